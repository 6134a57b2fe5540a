"""What runs inside the sandbox: it takes on its limits, and then runs the program.

It is given as source, and so imports nothing of the package.
"""

import contextlib
import json
import os
import resource
import sys
import types
from pathlib import Path
from typing import Any


def _confine(job: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # first to go, should the machine run short
        Path("/proc/self/oom_score_adj").write_text("1000")
    for name, value in job["limits"].items():
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))
    if user := job["user"]:  # the limit on processes does not hold for root
        for pipe in range(3):  # for programs that open /dev/stdin
            os.fchown(pipe, user, user)
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)


def _main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as file:
        job = json.load(file)
    _confine(job)
    sys.setrecursionlimit(50_000)
    sys.set_int_max_str_digits(50_000)
    # A program that is a script is the main module. One that is tested is not.
    name = "solution" if job["tests"] else "__main__"
    sys.modules[name] = module = types.ModuleType(name)
    for source in filter(None, (job["preamble"], job["program"], job["tests"])):
        exec(compile(source, name, "exec"), vars(module))
    if job["tests"]:  # an exit with status 0 proves nothing
        os.write(1, job["proof"].encode())
        os._exit(0)


if __name__ == "__main__":
    _main()
