"""The CUDA branches, on `simulated_gpu.py`. It changes PyTorch, so it has its own process."""

import json
import os
import socket
import subprocess
import sys

import pytest
from helpers import ROOT, logged, python
from test_scale import RUN, STRATEGIES

pytestmark = pytest.mark.slow
pytest.importorskip("triton")

WITH_SIMULATION = {name: value for name, value in os.environ.items() if "XDIST" not in name}
WITH_SIMULATION["PYTHONPATH"] = os.pathsep.join(str(ROOT / x) for x in ("tests", "benchmarks"))


def test_the_tests_for_a_gpu_pass_and_none_is_skipped(tmp_path):
    options = "-p", "simulated_gpu", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    tests = ROOT / "tests/test_on_gpu.py"
    done = python("-m", "pytest", *options, tests, env=WITH_SIMULATION, timeout=900)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:]


def test_the_gpu_script_passes():
    script = "import simulated_gpu, gpu_check, mercury.model.peak as peak, sys;"
    script += "peak._GPU_MATRIX_SIZE = 64; sys.exit(gpu_check.main())"
    done = python("-c", script, env=WITH_SIMULATION, timeout=900)
    assert done.returncode == 0 and "the FP8 kernel" in done.stdout, done.stdout + done.stderr


def test_two_gpus_train_save_and_resume(train, tmp_path):
    options = [*RUN, "device=auto", "trainer.max_steps=4"]
    commands = [
        [[*options, *STRATEGIES[name], f"run_dir={tmp_path}/{name}"], last, None]
        for name in ("ddp", "experts")
        for last in (2, None)
    ]
    script = "import simulated_gpu, runpy; runpy.run_module('ranks', run_name='__main__')"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {**WITH_SIMULATION, "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"MERCURY_KERNELS": "off", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, json.dumps(commands)]
    ranks = [subprocess.Popen(command, env={**shared, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    wanted = train("cpu", *RUN, "trainer.max_steps=4")
    for name in "ddp", "experts":
        for metric in "train/loss", "val/bound":
            assert logged(tmp_path / name, metric) == pytest.approx(
                logged(wanted, metric), rel=0.02
            )
