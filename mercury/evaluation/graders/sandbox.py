"""Run generated code under bubblewrap: no network, no file of the user's, and limits on the rest.

It guards against programs that go wrong. It shares the host's kernel, so it is no match for one
that was written to break out.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mercury.errors import MercuryError

OUTPUT_BYTES = 2**24
_SCRATCH, _SCRATCH_BYTES = "/scratch", 2**26
_LEAST_MEMORY = 2**26
_PROCESSES = 8  # threads count too
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")
_INSIDE = Path(__file__).with_name("inside.py").read_text()


class Ran(NamedTuple):
    failure: str | None
    output: str


@dataclasses.dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory: int  # of each process
    allow_unsandboxed: bool = False

    def check(self) -> None:
        if self.memory < _LEAST_MEMORY:
            raise MercuryError(f"task.memory is {self.memory} bytes; Python needs about 128MiB")
        if isinstance(cause := _wrapper(), str) and not self.allow_unsandboxed:
            raise MercuryError(
                f"generated code runs under bubblewrap, which {cause}; set"
                " task.allow_unsandboxed=true to run it with your own files and network instead"
            )

    def run(self, program: str, tests: str = "", stdin: str = "", preamble: str = "") -> Ran:
        """With `tests`, which follow the program, it fails unless they run to their end."""
        self.check()
        wrapper = _wrapper()
        job = {"preamble": preamble, "program": program, "tests": tests}
        return self._launch([] if isinstance(wrapper, str) else wrapper, job, stdin)

    def _launch(self, wrapper: list[str], sources: dict[str, str], stdin: str) -> Ran:
        limits = {"AS": self.memory, "FSIZE": _SCRATCH_BYTES, "CORE": 0}
        limits |= {"CPU": math.ceil(self.seconds) + 1, **({"NPROC": _PROCESSES} if wrapper else {})}
        user = 2**20 + secrets.randbelow(2**20) if wrapper and os.geteuid() == 0 else None
        proof = secrets.token_hex()
        with tempfile.TemporaryFile() as job, tempfile.TemporaryDirectory() as folder:
            settings = {"limits": limits, "user": user, "proof": proof}
            job.write(json.dumps({**sources, **settings}).encode())
            job.seek(0)
            home = _SCRATCH if wrapper else folder
            with subprocess.Popen(
                [*wrapper, sys.executable, "-s", "-P", "-c", _INSIDE, str(job.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
                pass_fds=[job.fileno()],
                start_new_session=True,
            ) as process:
                try:
                    limit, output, errors = _converse(process, stdin.encode(), self.seconds)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        if limit is None and process.returncode:
            limit = _cause(process.returncode, errors)
        if limit is None and sources["tests"] and proof not in output:
            limit = "exited early"
        return Ran(limit, output)


_ENVIRONMENT = {"PYTHONUTF8": "1", "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
_ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PATH": "/usr/bin:/bin"}


def _converse(
    process: "subprocess.Popen[bytes]", stdin: bytes, seconds: float
) -> tuple[str | None, str, str]:
    """The limit that it broke, if any, and what it wrote to its two outputs."""
    assert process.stdin and process.stdout and process.stderr
    deadline, unsent, limit = time.monotonic() + seconds, memoryview(stdin), None
    written = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr)}
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdin.fileno(), selectors.EVENT_WRITE)
        for pipe in written:
            selector.register(pipe, selectors.EVENT_READ)
        while limit is None and selector.get_map():
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.fd in written:
                    written[key.fd] += (piece := os.read(key.fd, 2**16))
                    if not piece:
                        selector.unregister(key.fd)
                    continue
                try:
                    unsent = unsent[os.write(key.fd, unsent[: 2**16]) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    selector.unregister(key.fd)
                    process.stdin.close()
            if sum(map(len, written.values())) > OUTPUT_BYTES:
                limit = "too much output"
            elif time.monotonic() > deadline:
                limit = "timeout"
    try:
        process.wait(0 if limit else deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        limit = limit or "timeout"
    output, errors = (data.decode(errors="replace") for data in written.values())
    return limit, output, errors


def _cause(status: int, errors: str) -> str:
    if (-status if status < 0 else status - 128) in (signal.SIGALRM, signal.SIGXCPU):
        return "timeout"
    lines = errors.strip().splitlines()
    return lines[-1][:200] if lines else f"exited with status {status}"


@functools.cache
def _wrapper() -> list[str] | str:
    """The start of a command that confines what follows it, or why there is none."""
    if (program := shutil.which("bwrap")) is None:
        return "is not installed (apt install bubblewrap)"
    command = [program, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += [f"--unshare-{space}" for space in ("ipc", "pid", "net", "uts")]
    if os.geteuid() == 0:  # to become another user with
        command += [w for cap in ("SETUID", "SETGID", "CHOWN") for w in ("--cap-add", f"CAP_{cap}")]
    else:
        command += ["--unshare-user"]
    pythons = sys.base_prefix, sys.prefix, str(Path(sys.executable).resolve().parent.parent)
    for path in dict.fromkeys((*_SYSTEM, *pythons)):
        parents = (word for one in Path(path).parents[-2::-1] for word in ("--dir", str(one)))
        command += [*parents, "--ro-bind-try", path, path] if path != "/" else []
    command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    # Before version 0.8 a folder in memory cannot be given a size, so there it is read-only.
    sized = ["--perms", "0777", "--size", str(_SCRATCH_BYTES), "--tmpfs"]
    for scratch in (sized, ["--dir"]):
        wrapper = [*command, *scratch, _SCRATCH, "--remount-ro", "/", "--chdir", _SCRATCH]
        trial = {"preamble": "", "program": "", "tests": "import typing"}
        if (failure := Sandbox(60, 2**31)._launch(wrapper, trial, "").failure) is None:
            return wrapper
    return f"does not work here ({failure})"
