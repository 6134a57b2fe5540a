"""Run generated code under bubblewrap, with no network, no files of the user's, and limits.

The sandbox guards against programs that go wrong. It shares the host's kernel, so it is no defence
against a program that was written to break out. `sandbox_runner.py` is the part that runs inside.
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

_MIB = 2**20
_MAX_OUTPUT_BYTES = 16 * _MIB
_MAX_FILE_BYTES = 64 * _MIB
_MIN_MEMORY = 64 * _MIB
_MAX_PROCESSES = 8  # Threads count too.
_PIPE_CHUNK_BYTES = 2**16
_MAX_NOTE_LENGTH = 200
_UNUSED_USER_IDS = range(2**20, 2**21)

_SCRATCH_FOLDER = "/scratch"
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")
_ENVIRONMENT = {
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PATH": "/usr/bin:/bin",
}
_RUNNER_SOURCE = Path(__file__).with_name("sandbox_runner.py").read_text()


class RunResult(NamedTuple):
    """How a program ended."""

    failure: str | None  # Why it failed, or None if it succeeded.
    output: str  # What it wrote to standard output.


class _Bubblewrap(NamedTuple):
    """Whether bubblewrap works on this machine."""

    command: list[str]  # What goes before a command to confine it. Empty if it does not work.
    problem: str | None = None  # Why it does not work, as the end of a sentence about it.


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """Runs Python programs, each in a new process with these limits."""

    seconds: float
    memory: int  # In bytes, for each process.
    allow_unsandboxed: bool = False  # Whether to run without bubblewrap where it does not work.

    def check(self) -> None:
        """Raise an error if programs cannot be run with these settings on this machine."""
        if self.memory < _MIN_MEMORY:
            raise MercuryError(f"task.memory is {self.memory} bytes; Python needs about 128MiB")
        problem = _find_bubblewrap().problem
        if problem is not None and not self.allow_unsandboxed:
            raise MercuryError(
                f"generated code runs under bubblewrap, which {problem}; set"
                " task.allow_unsandboxed=true to run it with your own files and network instead"
            )

    def run(self, program: str, tests: str = "", stdin: str = "", preamble: str = "") -> RunResult:
        """Run `preamble`, `program` and `tests` in that order, in one namespace.

        If there are tests, the program fails unless they run to their end.
        """
        self.check()
        return self._launch(_find_bubblewrap().command, program, tests, stdin, preamble)

    def _launch(
        self, wrapper: list[str], program: str, tests: str, stdin: str = "", preamble: str = ""
    ) -> RunResult:
        """Run the program behind the command `wrapper`, or unconfined if that is empty."""
        # These are named as the `RLIMIT_` constants of the `resource` module are.
        limits = {
            "AS": self.memory,
            "FSIZE": _MAX_FILE_BYTES,
            "CORE": 0,
            "CPU": math.ceil(self.seconds) + 1,
        }
        user_id = None
        if wrapper:
            # Outside a sandbox, this limit would count all the other processes of the user too.
            limits["NPROC"] = _MAX_PROCESSES
            if os.geteuid() == 0:  # It does not hold for root, so the program becomes another user.
                user_id = secrets.choice(_UNUSED_USER_IDS)
        success_marker = secrets.token_hex()
        job = {
            "preamble": preamble,
            "program": program,
            "tests": tests,
            "limits": limits,
            "user_id": user_id,
            "success_marker": success_marker,
        }

        with tempfile.TemporaryFile() as job_file, tempfile.TemporaryDirectory() as folder:
            job_file.write(json.dumps(job).encode())
            job_file.seek(0)
            home = _SCRATCH_FOLDER if wrapper else folder
            # -s and -P keep the user's site-packages and the working folder off `sys.path`.
            python = [sys.executable, "-s", "-P", "-c", _RUNNER_SOURCE, str(job_file.fileno())]
            with subprocess.Popen(
                [*wrapper, *python],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
                pass_fds=[job_file.fileno()],
                start_new_session=True,
            ) as process:
                try:
                    failure, output, errors = _communicate(process, stdin.encode(), self.seconds)
                finally:
                    # Kill the whole group, since the program may have started other processes.
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)

        if failure is None and process.returncode:
            failure = _describe_exit(process.returncode, errors)
        if failure is None and tests and success_marker not in output:
            failure = "exited early"
        return RunResult(failure, output)


def _communicate(
    process: "subprocess.Popen[bytes]", stdin: bytes, seconds: float
) -> tuple[str | None, str, str]:
    """Feed `stdin` to the process, and read its output until it ends or exceeds a limit.

    Return the limit that it exceeded, or None, and then its standard output and standard error.
    `Popen.communicate` would not do, because it puts no limit on the size of the output.
    """
    assert process.stdin and process.stdout and process.stderr
    deadline = time.monotonic() + seconds
    unsent = memoryview(stdin)
    output = bytearray()
    errors = bytearray()
    buffers = {process.stdout.fileno(): output, process.stderr.fileno(): errors}
    exceeded = None

    os.set_blocking(process.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdin.fileno(), selectors.EVENT_WRITE)
        for descriptor in buffers:
            selector.register(descriptor, selectors.EVENT_READ)
        while exceeded is None and selector.get_map():
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.fd in buffers:
                    chunk = os.read(key.fd, _PIPE_CHUNK_BYTES)
                    buffers[key.fd] += chunk
                    if not chunk:  # The program has closed this pipe.
                        selector.unregister(key.fd)
                else:
                    unsent = _write_some(key.fd, unsent)
                    if not unsent:
                        selector.unregister(key.fd)
                        process.stdin.close()
            if len(output) + len(errors) > _MAX_OUTPUT_BYTES:
                exceeded = "too much output"
            elif time.monotonic() > deadline:
                exceeded = "timeout"
    try:
        process.wait(0 if exceeded else deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        exceeded = exceeded or "timeout"
    return exceeded, output.decode(errors="replace"), errors.decode(errors="replace")


def _write_some(descriptor: int, data: memoryview) -> memoryview:
    """Write what the pipe will take of `data` now, and return the rest."""
    try:
        return data[os.write(descriptor, data[:_PIPE_CHUNK_BYTES]) :]
    except BrokenPipeError:  # The program will read no more.
        return memoryview(b"")


def _describe_exit(status: int, errors: str) -> str:
    """Return why a program exited with `status`, which is usually its traceback's last line."""
    # For a process that a signal killed, Python gives minus the signal and bubblewrap 128 plus it.
    signal_number = -status if status < 0 else status - 128
    if signal_number in (signal.SIGALRM, signal.SIGXCPU):
        return "timeout"
    lines = errors.strip().splitlines()
    return lines[-1][:_MAX_NOTE_LENGTH] if lines else f"exited with status {status}"


@functools.cache
def _find_bubblewrap() -> _Bubblewrap:
    """Build bubblewrap's command line, and check with a trivial program that it works."""
    executable = shutil.which("bwrap")
    if executable is None:
        return _Bubblewrap([], problem="is not installed (apt install bubblewrap)")
    common = [executable, *_isolation_arguments(), *_mount_arguments()]
    # Before version 0.8, bubblewrap cannot limit the size of a folder in memory. There the scratch
    # folder is a plain one, which becomes read-only with the root.
    writable_scratch = ["--perms", "0777", "--size", str(_MAX_FILE_BYTES), "--tmpfs"]
    read_only_scratch = ["--dir"]
    for make_scratch in (writable_scratch, read_only_scratch):
        command = [*common, *make_scratch, _SCRATCH_FOLDER]
        command += ["--remount-ro", "/", "--chdir", _SCRATCH_FOLDER]
        probe = Sandbox(seconds=60, memory=2048 * _MIB)
        failure = probe._launch(command, program="", tests="import typing").failure
        if failure is None:
            return _Bubblewrap(command)
    return _Bubblewrap([], problem=f"does not work here ({failure})")


def _isolation_arguments() -> list[str]:
    """Return the arguments that drop privileges, and hide the network and other processes."""
    arguments = ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    arguments += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"]
    if os.geteuid() == 0:
        # The runner needs these to become another user, and loses them when it does.
        for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN"):
            arguments += ["--cap-add", capability]
    else:
        arguments.append("--unshare-user")
    return arguments


def _mount_arguments() -> list[str]:
    """Return the arguments that show only the system's files and Python's, all read-only."""
    python_paths = (sys.base_prefix, sys.prefix, str(Path(sys.executable).resolve().parent.parent))
    arguments = []
    for path in dict.fromkeys((*_SYSTEM_PATHS, *python_paths)):
        if path == "/":  # That would show every file.
            continue
        # Make the folders above it, from the top down. The last of `parents` is the root.
        for parent in reversed(Path(path).parents[:-1]):
            arguments += ["--dir", str(parent)]
        arguments += ["--ro-bind-try", path, path]
    return [*arguments, "--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
