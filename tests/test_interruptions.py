"""A run loses nothing to a kill, a signal, a pre-emption or a full disk."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import EXPERTS, QUICK, ROOT, AfterStep, interpreter, mercury_cli, refusal, state_of

from mercury.training.checkpointing import RunFolder


def step_of(run_dir):
    path = run_dir / "checkpoints/last.ckpt"
    return torch.load(path, mmap=True)["global_step"] if path.exists() else 0


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def assert_same_weights(found, wanted, atol=0):
    torch.testing.assert_close(state_of(found), state_of(wanted), atol=atol, rtol=0)


@pytest.mark.slow
def test_ten_kills_at_random_moments_end_in_the_same_weights(train, tmp_path):
    command = [*QUICK, *EXPERTS, "trainer.max_steps=150", "trainer.checkpoint_every_n_steps=3"]
    command += ["data.word_problems.count=50", "trainer.accumulate_grad_batches=2"]
    run_dir, rng, during_a_save = tmp_path / "killed", random.Random(0), 0
    context = multiprocessing.get_context("forkserver")  # which imports the libraries once
    context.set_forkserver_preload(["mercury.training.run", "transformers.tokenization_utils_base"])
    for attempt in range(10):
        process = context.Process(
            target=mercury_cli, args=("train", *command, f"run_dir={run_dir}")
        )
        process.start()
        partial = run_dir / f"checkpoints/.last.ckpt.{process.pid}.partial"
        wait_for(partial.exists)
        if attempt % 2:
            time.sleep(rng.uniform(0, 0.5))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_save += partial.exists()
    print(during_a_save, "kills during a save; resuming from step", step_of(run_dir))
    assert during_a_save >= 2 and 0 < step_of(run_dir) < 150
    assert_same_weights(train("killed", *command), train("whole", *command))
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["last.ckpt"]
    exports = [(tmp_path / name / "export/model.safetensors") for name in ("killed", "whole")]
    assert exports[0].read_bytes() == exports[1].read_bytes()


def forked_ranks(run_dir, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {**os.environ, "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    command = [*interpreter(False), ROOT / "train.py", *options, f"run_dir={run_dir}"]
    return [
        subprocess.Popen(
            command, env={**shared, "LOCAL_RANK": rank}, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]


@pytest.mark.slow
def test_kills_during_a_sharded_save_lose_nothing(train, tmp_path):
    command = [*QUICK, *EXPERTS, "trainer.max_steps=60", "trainer.checkpoint_every_n_steps=2"]
    run_dir, rng, during_a_save = tmp_path / "killed", random.Random(0), 0

    def unfinished_saves():
        steps = (int(x.name[5:].split("-")[0]) for x in run_dir.glob("checkpoints/step_*-*"))
        return [step for step in steps if step > step_of(run_dir)]

    for attempt in range(6):
        before = step_of(run_dir)
        ranks = forked_ranks(run_dir, *command, "trainer=fsdp")
        wait_for(lambda: step_of(run_dir) > before and unfinished_saves())  # noqa: B023
        time.sleep(rng.uniform(0, 0.01))
        ranks[attempt % 2].kill()
        errors = [rank.communicate(timeout=60)[1] for rank in ranks]
        survivor = errors[1 - attempt % 2]
        assert "Traceback" not in survivor and "the same commands resume" in survivor, survivor
        during_a_save += bool(unfinished_saves())
        assert state_of(run_dir)
    print(during_a_save, "kills during a save; resuming from step", step_of(run_dir))
    assert during_a_save >= 2 and step_of(run_dir) < 60
    assert_same_weights(train("killed", *command), train("whole", *command), atol=1e-4)
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["last.ckpt"]


@pytest.fixture
def two_namespaces():
    """Two network namespaces joined by a cable, as the commands that run a program in each."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("this user cannot make network namespaces")
    holders = [subprocess.Popen(["unshare", "-n", "sleep", "600"]) for _ in range(2)]
    try:
        own = Path("/proc/self/ns/net").readlink()
        wait_for(lambda: all(Path(f"/proc/{x.pid}/ns/net").readlink() != own for x in holders))
        enter = [["nsenter", "-t", str(holder.pid), "-n"] for holder in holders]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        subprocess.run([*enter[0], *cable.split()], check=True)
        for number, prefix in enumerate(enter, 1):
            for line in (
                f"addr add 192.0.2.{number}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *line.split()], check=True)
        yield enter
    finally:
        for holder in holders:
            holder.kill()
            holder.wait()


@pytest.mark.slow
def test_losing_a_node_ends_the_job_and_the_same_commands_resume(train, tmp_path, two_namespaces):
    options = [*QUICK, "trainer.max_steps=80", "trainer.checkpoint_every_n_steps=5"]
    command = [sys.executable, ROOT / "train.py", *options, f"run_dir={tmp_path}/two"]
    command += ["trainer=fsdp", "trainer.devices=1", "trainer.num_nodes=2"]
    shared = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}

    def start_nodes():
        return [
            subprocess.Popen(
                [*enter, *command],
                env={**os.environ, **shared, "NODE_RANK": str(node), "OMP_NUM_THREADS": "1"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for node, enter in enumerate(two_namespaces)
        ]

    first, second = start_nodes()
    wait_for(lambda: step_of(tmp_path / "two") or first.poll() is not None)
    second.kill()
    errors, _ = (node.communicate(timeout=60)[1] for node in (first, second))
    assert first.returncode == 1 and "Traceback" not in errors, errors
    assert errors.splitlines()[-1].startswith("error: another process of this run has stopped")
    nodes = start_nodes()
    errors, _ = (node.communicate(timeout=200)[1] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0] and "resuming" in errors, errors
    assert_same_weights(tmp_path / "two", train("one", *options), atol=1e-4)


def test_a_full_disk_leaves_the_last_checkpoint(train):
    command = [*QUICK, "trainer.max_steps=6", "trainer.checkpoint_every_n_steps=2"]
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(trainer, module):
        if trainer.global_step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))

    try:
        with pytest.raises(SystemExit, match=r"cannot write .*last.ckpt: .* resumes from step 2$"):
            train("full", *command, callback=AfterStep(fill))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_same_weights(train("full", *command), train("whole", *command))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_that_it_interrupts(train, tmp_path, number):
    command = [*QUICK, "trainer.max_steps=6", "trainer.accumulate_grad_batches=2"]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in the background

    def send(trainer, module):
        if trainer.fit_loop.total_batch_idx == 4:  # half-way through step 3
            os.kill(os.getpid(), number)

    with pytest.raises(SystemExit) as exit_:
        train("parts", *command, callback=AfterStep(send))
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert (exit_.value.code, step_of(tmp_path / "parts")) == (128 + number, 3)
    assert_same_weights(train("parts", *command), train("whole", *command))


def test_two_commands_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).locked():
        assert "another command is training" in refusal("train", *QUICK, f"run_dir={tmp_path}")


LONG = [*QUICK, "trainer.max_steps=60", "trainer.checkpoint_every_n_steps=1000"]
LONG += ["trainer.log_every_n_steps=1"]


def started(run_dir, *options):
    command = [sys.executable, ROOT / "train.py", *options, *LONG, f"run_dir={run_dir}"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_for(lambda: any(run_dir.glob("**/metrics.csv")) or process.poll() is not None)
    return process


@pytest.mark.slow
def test_sigterm_to_every_process_saves_once(train, tmp_path):
    process = started(tmp_path / "two", "trainer=deepspeed", "data.workers=1")
    os.killpg(process.pid, signal.SIGTERM)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "Traceback" not in errors, errors
    assert f"SIGTERM: saved step {step_of(tmp_path / 'two')};" in errors
    assert_same_weights(train("two", *LONG), train("one", *LONG), atol=1e-4)


@pytest.mark.slow
def test_a_pre_empted_job_saves_and_is_requeued(train, tmp_path):
    import psutil

    process = started(tmp_path / "job", "-m", "hydra/launcher=submitit_local", "trainer.devices=2")
    for child in psutil.Process(process.pid).children(recursive=True):
        if "submitit.core._submit" in child.cmdline():
            child.send_signal(signal.SIGUSR2)
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == 0, errors
    (log,) = tmp_path.glob("job/.submitit/*/*_0_log.err")
    assert "SIGUSR2: saved step" in log.read_text() and "resuming" in log.read_text()
    assert_same_weights(tmp_path / "job/0", train("one", *LONG), atol=1e-4)
