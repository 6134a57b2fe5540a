"""The environment of every test, the order of the files, and the fixtures that several use."""

import csv
import gc
import importlib.util
import io
import json
import os
import tempfile
from pathlib import Path

import pytest
import speedups

# A worker takes a whole file at a time. These are the longest files of the slow tests and then of
# the quick ones, which start first so that no worker is left to run one alone at the end.
LONGEST_FILES = """learning scale simulated_gpu manual interruptions install evaluation portability
real_weights kernels sampling_step cli cache replay import server native""".split()

# Workers inherit the settings below, so what the user had of the hub's is handed down apart.
_OF_THE_HUB = "HF_HOME", "HF_HUB_OFFLINE", "XDG_CACHE_HOME"
_own = json.dumps({name: os.environ[name] for name in _OF_THE_HUB if name in os.environ})
USERS_ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in _OF_THE_HUB}
USERS_ENVIRONMENT |= json.loads(os.environ.setdefault("MERCURY_TEST_USERS_HUB", _own))

# The workers of a run share one folder, so that they build the C kernels and the fork server once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _SHARED = tempfile.TemporaryDirectory(prefix="mercury-tests-")
    os.environ.update(MERCURY_TEST_SHARED=_SHARED.name, MERCURY_TEST_PID=str(os.getpid()))

# Set before any library reads them: no test reaches a service or the user's caches unasked.
_SCRATCH = tempfile.TemporaryDirectory(prefix="mercury-tests-")
os.environ.update(
    HF_HOME=_SCRATCH.name,
    HF_DATASETS_CACHE=f"{_SCRATCH.name}/datasets",
    XDG_CACHE_HOME=os.environ["MERCURY_TEST_SHARED"],
    HF_HUB_OFFLINE="1",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_CACHE_DIR=_SCRATCH.name,
    WANDB_CONFIG_DIR=_SCRATCH.name,
    WANDB_DATA_DIR=_SCRATCH.name,
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # This process only starts the workers, which inherit these, and so it imports no PyTorch.
        # With more threads, or with threads that spin, the workers would fight for every core.
        os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
        # By default glibc returns each large tensor's memory, and the next one faults it in again.
        os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**29))
        return
    gc.disable()  # Until the tests are collected, nearly every new object is a library's, to keep.
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        if importlib.util.find_spec("triton"):
            speedups.speed_up_triton_interpreter()
    speedups.speed_up_hydra()
    importlib.import_module("forked")  # It notes the environment as it is now.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_make_parametrize_id(val, argname):
    """Workers must collect the same names, and bytes can hold a time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def steady_costs():
    """Draft trees follow these costs and no timing, so that counts of passes are repeatable."""
    from mercury.engine.drafting import planner
    from mercury.engine.drafting.costs import CostCurve

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "measure_costs", lambda *_: CostCurve([1, 2], [1.0, 1.02]))
        yield


@pytest.fixture
def public_data():
    folder = os.environ.get("MERCURY_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MERCURY_TEST_DATA does not point at the public data")
    return Path(folder).resolve()


@pytest.fixture
def use_kernels(monkeypatch):
    """A function that sets MERCURY_KERNELS for the rest of the test."""
    from mercury.kernels import dispatch

    def use(choice):
        monkeypatch.setenv("MERCURY_KERNELS", choice)
        dispatch.choice.cache_clear()

    yield use
    dispatch.choice.cache_clear()


@pytest.fixture
def threads():
    """A function that sets the count of threads for the rest of the test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """A chat model that has had a few steps on word problems."""
    from helpers import QUICK, mercury_cli

    run_dir = tmp_path_factory.mktemp("run")
    mercury_cli("train", *QUICK, f"run_dir={run_dir}", "trainer.max_steps=30")
    return run_dir / "export"


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Run the train command into a named folder, with a Lightning callback if one is given."""
    from helpers import mercury_cli

    from mercury.training import run

    real = run.train

    def command(name, *arguments, callback=None):
        monkeypatch.setattr(
            run, "train", lambda config: real(config, [callback] if callback else [])
        )
        mercury_cli("train", *arguments, f"run_dir={tmp_path / name}")
        return tmp_path / name

    return command


@pytest.fixture
def report(capsys):
    """Run the report command, and return what it prints: as rows if that is CSV."""
    from helpers import mercury_cli

    def command(*arguments):
        capsys.readouterr()
        mercury_cli("report", *arguments)
        printed = capsys.readouterr().out
        return list(csv.DictReader(io.StringIO(printed))) if "csv" in arguments else printed

    return command


@pytest.fixture
def text(tmp_path):
    from helpers import SMALL

    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(f"the cat sat on mat {n}. the dog sat too." for n in range(100)))
    return ["experiment=pretrain_tiny", f"data.path={path}", "data.max_length=32", *SMALL]
