"""The script that runs inside the sandbox. It applies the limits, and then runs the program.

`sandbox.py` passes this file's text to `python -c`, so it can import nothing from the package. Its
one argument is a file descriptor, from which it reads the job as JSON.
"""

import contextlib
import json
import os
import resource
import sys
import types
from pathlib import Path

_STDIN, _STDOUT, _STDERR = range(3)
# Solutions to contest problems recurse deeply, and print huge integers.
_RECURSION_LIMIT = 50_000
_MAX_INTEGER_DIGITS = 50_000


def _apply_limits(limits: dict[str, int]) -> None:
    # If the machine runs out of memory, the kernel should kill this process first.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    for name, value in limits.items():
        with contextlib.suppress(ValueError):  # The limit is already lower.
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))


def _become_user(user_id: int) -> None:
    # The user must own the pipes, since some programs open /dev/stdin.
    for descriptor in (_STDIN, _STDOUT, _STDERR):
        os.fchown(descriptor, user_id, user_id)
    os.setgroups([])
    os.setgid(user_id)
    os.setuid(user_id)


def _main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as file:
        job = json.load(file)
    _apply_limits(job["limits"])
    if job["user_id"]:
        _become_user(job["user_id"])
    sys.setrecursionlimit(_RECURSION_LIMIT)
    sys.set_int_max_str_digits(_MAX_INTEGER_DIGITS)

    # A script runs as the main module. A program with tests does not, so that whatever it guards
    # with `if __name__ == "__main__"` is skipped.
    name = "solution" if job["tests"] else "__main__"
    module = types.ModuleType(name)
    sys.modules[name] = module
    for source in (job["preamble"], job["program"], job["tests"]):
        if source:
            exec(compile(source, name, "exec"), vars(module))
    if job["tests"]:
        # A status of 0 would not prove that the tests ran, since the program may exit by itself.
        os.write(_STDOUT, job["success_marker"].encode())
        os._exit(0)


if __name__ == "__main__":
    _main()
