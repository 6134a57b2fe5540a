"""Where the model of an evaluation runs: in this process, or in a worker for each device.

The jobs of a sweep share it for as long as they name the same model.
"""

import dataclasses
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch

from mercury.api import LanguageModel, load
from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.model.devices import choose_device, cores

# Yields rows as it finishes them. To reach a worker, it must pickle.
Work = Callable[[LanguageModel, Sequence[Any]], Iterator[list[Fields]]]


class Here:
    busy = False

    def __init__(self, checkpoint: str, options: dict[str, Any]) -> None:
        self.lm = load(checkpoint, **options)
        self.facts = {
            "weights": {"sha256": self.lm.fingerprint()},
            "machine": machine_of(self.lm.model.device),
        }

    def run(self, work: Work, jobs: Sequence[Any]) -> Iterator[list[Fields]]:
        return work(self.lm, jobs)

    def close(self) -> None:
        pass


class Workers:
    """`lm` has no weights: it is for options and prompts."""

    def __init__(self, checkpoint: str, options: dict[str, Any], count: int) -> None:
        device = choose_device(options["device"])
        self.lm = load(checkpoint, **{**options, "device": torch.device("meta")})
        places, threads = ["cpu"] * count, max(cores() // count, 1)
        if device.type == "cuda":
            places = [f"cuda:{(device.index or 0) + n}" for n in range(count)]
            choose_device(places[-1])
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        self.busy: set[Connection] = set()  # with rows of the latest work still to come
        for place in places:
            ours, theirs = context.Pipe()
            arguments = theirs, checkpoint, {**options, "device": place}, threads
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.facts = [_received(pipe) for pipe in self._pipes][0]  # noqa: RUF015 (all must load)

    def run(self, work: Work, jobs: Sequence[Any]) -> Iterator[list[Fields]]:
        for first, pipe in enumerate(self._pipes):
            pipe.send((work, jobs[first :: len(self._pipes)]))
        self.busy = busy = set(self._pipes)
        while busy:
            for pipe in cast(list[Connection], wait(busy)):
                if (rows := _received(pipe)) is None:
                    busy.remove(pipe)
                else:
                    yield rows

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


@dataclasses.dataclass
class Hosts:
    """Keeps the last host, unless a failed job left it at work."""

    _named: Any = None
    _host: Here | Workers | None = None

    def get(self, checkpoint: str, options: dict[str, Any], workers: int) -> Here | Workers:
        if self._host is None or self._host.busy or self._named != (checkpoint, options, workers):
            self.close()
            self._host = (
                Workers(checkpoint, options, workers) if workers > 1 else Here(checkpoint, options)
            )
            self._named = checkpoint, options, workers
        return self._host

    def close(self) -> None:
        if self._host is not None:
            self._host.close()
        self._host = None


def _serve(pipe: Connection, checkpoint: str, options: dict[str, Any], threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends its workers itself
    torch.set_num_threads(threads)
    try:
        try:
            host = Here(checkpoint, options)
            pipe.send(host.facts)
            while True:
                for rows in host.run(*pipe.recv()):
                    pipe.send(rows)
                pipe.send(None)
        except MercuryError as error:
            pipe.send(error)
    except (EOFError, ConnectionError):  # the command is gone
        return


def _received(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError) as error:
        raise MercuryError(
            "a worker died; the same command resumes from the finished rows"
        ) from error
    if isinstance(message, MercuryError):
        raise message
    return message


def machine_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name.strip()}, {torch.get_num_threads()} threads"
