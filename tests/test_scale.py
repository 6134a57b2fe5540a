"""Every way to share a run out gives the run of one process."""

import collections
import functools
import json
import os
import socket
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    EXPERTS,
    QUICK,
    ROOT,
    AfterStep,
    interpreter,
    load_rows,
    logged,
    mercury_cli,
    python,
    refusal,
)
from ranks import meddle
from safetensors.torch import load_file
from test_block_drafter import drafter_run

import mercury

# Odd sizes leave the shards uneven. Six experts at this batch leave some without a token.
RUN = [*QUICK, *EXPERTS, "model.layers=2", "model.mlp_width=33", "model.moe.dense_layers=1"]
RUN += ["model.moe.experts=6", "trainer.max_steps=6", "trainer.val_every_n_steps=3"]
RUN += ["trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=1"]
STRATEGIES = {
    "ddp": ["trainer=ddp"],
    "fsdp": ["trainer=fsdp"],
    "experts": ["trainer=fsdp", "trainer.expert_parallel=2"],
    "zero1": ["trainer=deepspeed", "trainer.zero_stage=1"],
    "zero2": ["trainer=deepspeed"],
    "zero3": ["trainer=deepspeed", "trainer.zero_stage=3"],
}
DRAFTER_STRATEGIES = "ddp", "fsdp", "zero3"
SPLIT = ["trainer.accumulate_grad_batches=2", "trainer.gradient_checkpointing=true"]
QUESTIONS = ["task=word_problems", "trainer.val_questions=3", "trainer.val_samples=3"]
UNIFORM = ["noise=uniform", "objective=sedd", "optimizer=adamw", "model.tie_embeddings=false"]


def on_ranks(count, commands, nodes=False, fresh=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {**os.environ, "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    script = [*interpreter(fresh), ROOT / "tests/ranks.py", json.dumps(commands)]
    own = "NODE_RANK" if nodes else "LOCAL_RANK"
    ranks = [subprocess.Popen(script, env={**shared, own: str(rank)}) for rank in range(count)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def assert_same_run(found, wanted):
    for name in ("train/loss", "train/grad_norm", "train/flops", "val/bound"):
        assert logged(found, name) == pytest.approx(logged(wanted, name), rel=1e-4, nan_ok=True)
    weights = [mercury.load(run / "export").model.state_dict() for run in (found, wanted)]
    print("differs by", max((weights[0][k] - x).abs().max().item() for k, x in weights[1].items()))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def assert_even_shares(run_dir, count):
    """No value is stored twice, and no rank stores much more than another."""
    (folder,) = run_dir.glob("checkpoints/step_*")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    values = collections.Counter()
    for index, stored in metadata.storage_data.items():
        chunks = metadata.state_dict_metadata[index.fqn].chunks
        (chunk,) = (chunk for chunk in chunks if chunk.offsets == index.offset)
        values[stored.relative_path] += chunk.sizes.numel()
    total = sum(tensor.size.numel() for tensor in metadata.state_dict_metadata.values())
    assert len(values) == count and values.total() == total
    assert max(values.values()) < 1.1 * total / count


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scale")
    variants = {
        "plain": [],
        "split": [*UNIFORM, *SPLIT, "model.self_conditioning=true"],
        "lora": [f"init_from={folder}/one-plain/export", "lora.rank=3"],
        "streamed": [f"init_from={folder}/one-plain/export", "lora.rank=3", *QUESTIONS],
    }
    for name, options in variants.items():
        whole = [option for option in options if option not in SPLIT]
        mercury_cli("train", *RUN, *whole, f"run_dir={folder}/one-{name}")
    drafter = [*drafter_run(folder), "block_drafter.store_states=false"]
    mercury_cli("train", *drafter, f"run_dir={folder}/one-drafter")
    commands = [
        [[*drafter, *STRATEGIES[name], f"run_dir={folder}/{name}-drafter"], None, None]
        for name in DRAFTER_STRATEGIES
    ]
    for step, (strategy, choice) in enumerate(STRATEGIES.items(), 1):
        for name, options in variants.items():
            commands.append(
                [[*RUN, *choice, *options, f"run_dir={folder}/{strategy}-{name}"], None, None]
            )
        commands.append([[*RUN, *choice, f"run_dir={folder}/{strategy}-nan"], None, 3])
        commands.append([[*RUN, *choice, f"run_dir={folder}/{strategy}-cut"], 3, None])
        commands.append([[*RUN, *choice, f"run_dir={folder}/relay"], step % 6 or None, None])
        mixed = ["trainer.precision=bf16-mixed", f"run_dir={folder}/{strategy}-bf16"]
        commands.append([[*RUN, *choice, *mixed], None, None])
    on_ranks(2, commands, fresh=True)  # Lightning reads a process's rank at import.
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
class TestTwoRanks:
    @pytest.mark.parametrize("variant", ["plain", "split", "lora"])
    def test_it_ends_as_one_process_does(self, runs, strategy, variant):
        assert_same_run(runs / f"{strategy}-{variant}", runs / f"one-{variant}")

    def test_the_ranks_share_a_validation_even_a_layer_at_a_time(self, runs, strategy):
        found, wanted = runs / f"{strategy}-streamed", runs / "one-streamed"
        assert_same_run(found, wanted)
        for name in "samples", "answers":
            texts = [
                [x["text"] for x in load_rows(run / f"logs/{name}.jsonl")]
                for run in (found, wanted)
            ]
            assert texts[0] == texts[1] and len(texts[0]) == 6

    def test_each_rank_writes_its_share(self, runs, strategy):
        assert_even_shares(runs / f"{strategy}-plain", 2)

    def test_a_nan_on_one_rank_skips_the_step_on_both(self, runs, strategy, train):
        one = train("a", *RUN, callback=AfterStep(functools.partial(meddle, None, 3)))
        assert logged(runs / f"{strategy}-nan", "train/skipped_steps")[6] == 1
        assert_same_run(runs / f"{strategy}-nan", one)

    def test_its_checkpoint_resumes_on_one_process(self, runs, strategy, capsys):
        mercury_cli("train", *RUN, f"run_dir={runs}/{strategy}-cut")
        assert "at step 3 of 6" in capsys.readouterr().err
        assert_same_run(runs / f"{strategy}-cut", runs / "one-plain")

    def test_bfloat16_rounds_and_changes_no_more(self, runs, strategy):
        found, wanted = (logged(runs / n, "train/loss") for n in (f"{strategy}-bf16", "one-plain"))
        assert found == pytest.approx(wanted, rel=0.01) and found != pytest.approx(wanted, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", DRAFTER_STRATEGIES)
def test_a_block_drafter_ends_as_on_one_process(runs, strategy):
    files = [runs / f"{name}-drafter/export/drafter.safetensors" for name in (strategy, "one")]
    torch.testing.assert_close(*map(load_file, files), atol=1e-4, rtol=0)
    assert not (runs / f"{strategy}-drafter/teacher/parts").exists()


@pytest.mark.slow
def test_each_strategy_resumes_the_one_before(runs):
    assert len(list(runs.glob("relay/logs/version_*"))) == len(STRATEGIES)
    assert_same_run(runs / "relay", runs / "one-plain")


@pytest.mark.slow
def test_four_ranks_resume_on_four_on_two_and_on_one(train, tmp_path):
    """With experts, four ranks make two groups."""
    layouts = {
        name: [*RUN, *STRATEGIES[name], "trainer.devices=4"] for name in ("experts", "zero3")
    }
    commands = []
    for name, options in layouts.items():
        commands += [[[*options, f"run_dir={tmp_path}/{name}-{n}"], 3, None] for n in (4, 2, 1)]
        commands.append([[*options, f"run_dir={tmp_path}/{name}-4"], None, None])
    on_ranks(4, commands, fresh=True)
    on_two = [[*RUN, "trainer=fsdp", f"run_dir={tmp_path}/{name}-2"] for name in layouts]
    on_ranks(2, [[options, None, None] for options in on_two])
    one = train("one", *RUN)
    for name in layouts:
        assert_even_shares(tmp_path / f"{name}-1", 4)
        train(f"{name}-1", *RUN)
        assert [x.name for x in tmp_path.glob(f"{name}-1/checkpoints/*")] == ["last.ckpt"]
        for count in 4, 2, 1:
            assert_same_run(tmp_path / f"{name}-{count}", one)


@pytest.mark.slow
def test_two_nodes(train, tmp_path):
    options = [
        "trainer=fsdp",
        "trainer.devices=1",
        "trainer.num_nodes=2",
        f"run_dir={tmp_path}/two",
    ]
    on_ranks(2, [[[*RUN, *options], None, None]], nodes=True)
    assert_same_run(tmp_path / "two", train("one", *RUN))


@pytest.mark.slow
def test_compiling_does_not_change_a_run(train, tmp_path):
    options = ["model.layers=1", "model.moe.dense_layers=0"]
    compiled = ["trainer.compile=true", f"run_dir={tmp_path}/two"]
    cache = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = python(ROOT / "train.py", *RUN, *options, *compiled, env=cache, timeout=600)
    assert done.returncode == 0, done.stderr
    assert any((tmp_path / "inductor").rglob("*.so"))
    assert_same_run(tmp_path / "two", train("one", *RUN, *options))


@pytest.mark.slow
def test_a_sweep_on_two_ranks_gives_a_folder_per_point(train, tmp_path):
    options = ["hydra/launcher=submitit_local", "trainer.devices=2", f"run_dir={tmp_path}/sweep"]
    done = python(ROOT / "train.py", "-m", *RUN, *options, "seed=1,2", fresh=False)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("sweep/*=*")) == ["seed=1", "seed=2"]
    assert len(list(tmp_path.glob("sweep/.submitit/*/*_1_log.out"))) == 2  # of each second rank
    assert_same_run(tmp_path / "sweep/seed=2", train("one", *RUN, "seed=2"))
    one, two = (load_file(tmp_path / f"sweep/seed={n}/export/model.safetensors") for n in (1, 2))
    assert not one["embedding"].equal(two["embedding"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("trainer.zero_stage=2", "goes with trainer=deepspeed"),
        ("trainer=deepspeed trainer.zero_stage=4", "zero_stage must be in [1, 3]"),
        ("trainer=deepspeed trainer.zero_stage=3 trainer.compile=true", "cannot trace ZeRO-3"),
        ("trainer=ddp trainer.expert_parallel=2", "needs trainer=fsdp"),
        ("trainer=fsdp trainer.expert_parallel=4", "must divide the run's 2 devices"),
        ("trainer=fsdp trainer.expert_parallel=2", "must divide the model's experts (none)"),
        ("trainer=fsdp trainer.expert_parallel=2 model.moe.experts=3", "model's experts (3)"),
        ("trainer=ddp data.batch_size=3", "must be a multiple of trainer.devices"),
        ("trainer.num_nodes=2", "needs Slurm, torchrun, or MASTER_ADDR"),
        ("lora.rank=4", "give one as init_from"),
        ("lora.alpha=4", "no effect without lora.rank"),
        ("task=perplexity", "asks no questions"),
        ("hydra/launcher=submitit_local", "needs -m"),
        ("-m hydra/launcher=submitit_local trainer=fsdp", "needs trainer.devices"),
        ("-m seed=1,2 trainer=fsdp", "hydra/launcher=submitit_local"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, options, cause):
    assert cause in refusal("train", *QUICK, *options.split(), f"run_dir={tmp_path}")
    assert not any(tmp_path.glob("logs"))


def test_a_launcher_must_start_a_process_for_each_device(tmp_path, monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert "started 4 processes" in refusal("train", *QUICK, f"run_dir={tmp_path}")
