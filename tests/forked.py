"""A stand-in for `python` whose process has the large libraries imported already.

Importing PyTorch and Lightning takes many seconds, and most commands in the tests take less. So one
server imports them, and forks a process for each command. Start a command as usual:

    subprocess.run([*forked.interpreter(), "train.py", "experiment=quickstart"])

This starts a small client, which hands its arguments, environment, folder and standard streams to
the server, and exits as the command does. Killing the client kills the command. The arguments are a
script, `-m MODULE` or `-c CODE`, and then its own. Mercury itself is imported anew each time.

Use a real interpreter to test what happens at import, a variable that a library reads at import,
or signals.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "lightning",
    "transformers.tokenization_utils_tokenizers",
    "hydra",
    "fastapi",
    "uvicorn",
]
STANDARD_STREAMS = [0, 1, 2]

# conftest.py imports this module before any test has changed the environment.
_SERVER_ENVIRONMENT = dict(os.environ)


def interpreter():
    """Return the words that replace `sys.executable`. The first call of a run starts the server."""
    from filelock import FileLock

    address = Path(_SERVER_ENVIRONMENT["MERCURY_TEST_SHARED"], "fork")
    with FileLock(f"{address}.lock"):
        if not address.exists():
            # Clients queue on the socket while the server does its imports.
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(address))
                listener.listen()
                command = [
                    sys.executable,
                    __file__,
                    "serve",
                    _SERVER_ENVIRONMENT["MERCURY_TEST_PID"],
                ]
                subprocess.Popen(command, stdin=listener, env=_SERVER_ENVIRONMENT)
    return [sys.executable, "-S", __file__, str(address)]


def run_client(address, arguments):
    """Have the server run a command, and return its exit status."""
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": str(Path.cwd())}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], STANDARD_STREAMS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.makefile().readline())


def serve(pytest_pid):
    """Fork for each client until pytest ends. Only a forked process returns, with its request."""
    listener = socket.socket(fileno=os.dup(0))
    gc.disable()
    for name in PRELOADED:  # Nothing may compute here: a pool of threads does not survive a fork.
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    while is_running(pytest_pid):
        if select.select([listener], [], [], 0.5)[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return supervise(connection)
    os._exit(0)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def supervise(connection):
    """Fork the command's process, which alone returns, and tell the client how it ended."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    for received, standard in zip(streams, STANDARD_STREAMS, strict=True):
        os.dup2(received, standard)
        os.close(received)
    pid = os.fork()
    if pid == 0:
        return request
    while True:
        client_is_gone = select.select([connection], [], [], 0.02)[0]
        if client_is_gone:
            os.kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, 0 if client_is_gone else os.WNOHANG)
        if ended:
            with contextlib.suppress(OSError):
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
            os._exit(0)


def run_command(arguments, environment, folder):
    """Do what `python` does with these arguments."""
    import numpy
    import torch

    # The server's stream objects remember whether its own files were terminals or could seek.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(  # noqa: SIM115
        2, "w", buffering=1, errors="backslashreplace", closefd=False
    )
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    # Two new processes would not draw the same numbers.
    torch.seed()
    numpy.random.seed()

    first, *rest = arguments
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path[0] = ""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = rest
        sys.path[0] = folder
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = str(Path(first).resolve().parent)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run_command(**serve(int(sys.argv[2])))
    else:
        exit_status = run_client(sys.argv[1], sys.argv[2:])
        sys.exit(exit_status if exit_status >= 0 else f"signal {-exit_status} ended the command")
