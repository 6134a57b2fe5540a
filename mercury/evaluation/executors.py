"""Where the model of an evaluation runs: in this process, or in a worker process for each device.

An executor holds a loaded model, and applies a `RowFunction` to it and to a list of inputs. The
jobs of a sweep share one executor for as long as they load the same model.
"""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, cast

import torch

from mercury.api import LanguageModel, load
from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.logs import log_to_stderr
from mercury.model.devices import choose_device, cores

# Takes a model and some inputs, and yields rows of results as it finishes them. It must be
# picklable, so that it can be sent to a worker.
RowFunction = Callable[[LanguageModel, Sequence[Any]], Iterator[list[Fields]]]


class LocalExecutor:
    """Runs the model in this process. `provenance` names its weights and its machine."""

    busy = False

    def __init__(self, checkpoint: str, load_options: dict[str, Any]) -> None:
        self.lm = load(checkpoint, **load_options)
        self.provenance = {
            "weights": {"sha256": self.lm.fingerprint()},
            "machine": machine_of(self.lm.model.device),
        }

    def run(self, function: RowFunction, inputs: Sequence[Any]) -> Iterator[list[Fields]]:
        """Yield the rows that `function` makes of `inputs`."""
        return function(self.lm, inputs)

    def close(self) -> None:
        """Do nothing: the model is freed with this object."""


class MultiprocessExecutor:
    """Runs a copy of the model in each of several processes, and deals the inputs out among them.

    Each worker gets one GPU, or an equal share of the CPU's cores. `lm` is on the meta device: it
    has no weights, and serves only to resolve options and to build prompts.
    """

    def __init__(self, checkpoint: str, load_options: dict[str, Any], num_workers: int) -> None:
        first_device = choose_device(load_options["device"])
        self.lm = load(checkpoint, **{**load_options, "device": torch.device("meta")})
        num_threads = max(cores() // num_workers, 1)
        context = multiprocessing.get_context("spawn")
        self._pipes: list[Connection] = []
        self._processes = []
        self._working: set[Connection] = set()  # The workers that have rows yet to send.
        for device in _worker_devices(first_device, num_workers):
            parent_end, worker_end = context.Pipe()
            arguments = (worker_end, checkpoint, {**load_options, "device": device}, num_threads)
            process = context.Process(target=_worker_main, args=arguments, daemon=True)
            process.start()
            worker_end.close()
            self._processes.append(process)
            self._pipes.append(parent_end)
        # Wait for every worker, so that a failure to load is raised here.
        provenances = [_receive(pipe) for pipe in self._pipes]
        self.provenance = provenances[0]

    @property
    def busy(self) -> bool:
        """Whether the rows of the last `run` have not all been read."""
        return bool(self._working)

    def run(self, function: RowFunction, inputs: Sequence[Any]) -> Iterator[list[Fields]]:
        """Yield the rows that `function` makes of `inputs`, in the order in which they arrive."""
        for index, pipe in enumerate(self._pipes):
            pipe.send((function, inputs[index :: len(self._pipes)]))
        self._working = set(self._pipes)
        while self._working:
            for pipe in cast(list[Connection], wait(self._working)):
                rows = _receive(pipe)
                if rows is None:
                    self._working.remove(pipe)
                else:
                    yield rows

    def close(self) -> None:
        """End the workers."""
        for process in self._processes:
            process.kill()
            process.join()


Executor = LocalExecutor | MultiprocessExecutor


class _ExecutorKey(NamedTuple):
    checkpoint: str
    load_options: dict[str, Any]
    num_workers: int


class ExecutorCache:
    """Keeps the last executor, so that a sweep does not load the same model for every job."""

    def __init__(self) -> None:
        self._key: _ExecutorKey | None = None
        self._executor: Executor | None = None

    def get(self, checkpoint: str, load_options: dict[str, Any], num_workers: int) -> Executor:
        """Return an executor for this model, which is the last one if that can be used again."""
        key = _ExecutorKey(checkpoint, load_options, num_workers)
        # A job that failed may have left its workers busy. Their rows must not reach the next job.
        if self._executor is None or self._executor.busy or self._key != key:
            self.close()
            if num_workers > 1:
                self._executor = MultiprocessExecutor(checkpoint, load_options, num_workers)
            else:
                self._executor = LocalExecutor(checkpoint, load_options)
            self._key = key
        return self._executor

    def close(self) -> None:
        """Close the executor, if there is one."""
        if self._executor is not None:
            self._executor.close()
        self._executor = None


def machine_of(device: torch.device) -> str:
    """Return the name of the GPU, or of the CPU with its number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name.strip()}, {torch.get_num_threads()} threads"


def _worker_devices(first: torch.device, num_workers: int) -> list[str]:
    if first.type != "cuda":
        return ["cpu"] * num_workers
    devices = [f"cuda:{(first.index or 0) + offset}" for offset in range(num_workers)]
    choose_device(devices[-1])  # This raises an error if there are too few GPUs.
    return devices


def _worker_main(
    pipe: Connection, checkpoint: str, load_options: dict[str, Any], num_threads: int
) -> None:
    """Load the model, and then run whatever the parent sends.

    The worker first sends its provenance. For each function and its inputs it sends lists of rows,
    and then None. A `MercuryError` is sent in place of any of these, and ends the worker.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends its workers.
    log_to_stderr()
    torch.set_num_threads(num_threads)
    try:
        try:
            executor = LocalExecutor(checkpoint, load_options)
            pipe.send(executor.provenance)
            while True:
                function, inputs = pipe.recv()
                for rows in executor.run(function, inputs):
                    pipe.send(rows)
                pipe.send(None)
        except MercuryError as error:
            pipe.send(error)
    except (EOFError, ConnectionError):  # The parent is gone.
        return


def _receive(pipe: Connection) -> Any:
    """Return a worker's next message, or raise the error that it sent."""
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError) as error:
        raise MercuryError(
            "a worker died; the same command resumes from the finished rows"
        ) from error
    if isinstance(message, MercuryError):
        raise message
    return message
