"""Compare two formulas by value, with math-verify in a process that can be killed.

Its own timeouts are signals, which a huge power inside one C call never hears. Run as a script,
this file is that process.
"""

import atexit
import contextlib
import json
import queue
import select
import subprocess
import sys

SECONDS = 5.0  # for one comparison
_START_SECONDS = 120.0
_MEMORY = 2**32

_idle: "queue.SimpleQueue[subprocess.Popen[bytes]]" = queue.SimpleQueue()


def equal(gold: str, answer: str) -> bool | None:
    """None if it cannot be told in time. Safe to call from several threads."""
    try:
        worker = _idle.get_nowait()
    except queue.Empty:
        worker = _started()
    assert worker.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
    if not (line := _reply(worker, SECONDS)):
        _end(worker)
        return None
    _idle.put(worker)
    return json.loads(line)


def _started() -> "subprocess.Popen[bytes]":
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    worker = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(_end, worker)
    if not _reply(worker, _START_SECONDS):
        raise OSError("the maths grader did not start; is math-verify installed?")
    return worker


def _reply(worker: "subprocess.Popen[bytes]", seconds: float) -> bytes:
    assert worker.stdout is not None
    return worker.stdout.readline() if select.select([worker.stdout], [], [], seconds)[0] else b""


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with worker:
        worker.kill()


def _serve() -> None:
    import logging
    import resource
    import signal
    import warnings

    from math_verify import LatexExtractionConfig, parse, verify

    def compare(*formulas: str) -> bool:
        boxes = (f"$\\boxed{{{formula}}}$" for formula in formulas)
        gold, answer = (parse(x, [LatexExtractionConfig()], parsing_timeout=None) for x in boxes)
        return verify(gold, answer, timeout_seconds=None)

    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    print(json.dumps(compare(r"\frac{x}{2}", "0.5x")), flush=True)  # the first parse is slow
    for line in sys.stdin:
        signal.alarm(int(4 * SECONDS))  # which ends this process if its parent is gone
        print(json.dumps(compare(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
