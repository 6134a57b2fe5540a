"""Compare two formulas by value, with the math-verify library in a process that can be killed.

The library's timeouts are signals, and Python cannot handle one while a single call into C computes
something like a huge power. So the comparisons run in worker processes, each of which is this file
run as a script. A worker reads a JSON line `[gold, answer]`, and writes a line `true` or `false`.
"""

import atexit
import contextlib
import json
import queue
import select
import subprocess
import sys

TIMEOUT_SECONDS = 5.0  # For one comparison.
_STARTUP_SECONDS = 120.0
_MAX_MEMORY = 4 * 2**30


class _Worker:
    """A process that compares formulas, one pair at a time."""

    def __init__(self) -> None:
        # -P keeps this folder off `sys.path`, where `numbers.py` would hide the standard module.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        atexit.register(self.kill)
        if not self._read_line(_STARTUP_SECONDS):
            raise OSError("the maths grader did not start; is math-verify installed?")

    def compare(self, gold: str, answer: str) -> bool | None:
        """Return whether the formulas are equal, or None if the process is too slow or has died."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
        line = self._read_line(TIMEOUT_SECONDS)
        return json.loads(line) if line else None

    def kill(self) -> None:
        with self._process:  # On leaving, this closes the pipes and waits for the process.
            self._process.kill()

    def _read_line(self, seconds: float) -> bytes:
        assert self._process.stdout is not None
        readable, _, _ = select.select([self._process.stdout], [], [], seconds)
        return self._process.stdout.readline() if readable else b""


_idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()


def equal_in_value(gold: str, answer: str) -> bool | None:
    """Return whether two LaTeX formulas are equal, or None if that cannot be told in time.

    It is safe to call from several threads: each takes an idle worker, or starts another.
    """
    try:
        worker = _idle_workers.get_nowait()
    except queue.Empty:
        worker = _Worker()
    is_equal = worker.compare(gold, answer)
    if is_equal is None:
        worker.kill()
    else:
        _idle_workers.put(worker)
    return is_equal


def _worker_main() -> None:
    import logging
    import resource
    import signal
    import warnings

    from math_verify import LatexExtractionConfig, parse, verify

    def parsed(formula: str) -> object:
        return parse(f"$\\boxed{{{formula}}}$", [LatexExtractionConfig()], parsing_timeout=None)

    def reply_to(gold: str, answer: str) -> None:
        is_equal = verify(parsed(gold), parsed(answer), timeout_seconds=None)
        print(json.dumps(is_equal), flush=True)

    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    # The first comparison is slow, so one is made now. Its line says that the worker is ready.
    reply_to(r"\frac{x}{2}", "0.5x")
    for line in sys.stdin:
        # If the parent has died and cannot kill a stuck worker, the alarm ends it.
        signal.alarm(int(4 * TIMEOUT_SECONDS))
        gold, answer = json.loads(line)
        reply_to(gold, answer)
        signal.alarm(0)


if __name__ == "__main__":
    _worker_main()
