"""Write a file or a folder so that a crash leaves the old one or the new one, never half of one."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mercury.errors import MercuryError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path beside `target`, and move what was written there into place.

    Whatever else an old folder held, such as a user's notes, moves into the new one.
    """
    target = target.resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        yield target  # a device or a pipe is written to, not replaced
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.rglob("*")]):
            with file.open("rb") as written:  # or a power cut could keep the name and not the bytes
                os.fsync(written.fileno())
        if scratch.is_dir() and target.is_dir():
            # A folder cannot be renamed over another, so the old one steps aside first.
            old = target.rename(scratch.with_suffix(".old"))
            scratch.rename(target)
            for entry in old.iterdir():
                if not (target / entry.name).exists():
                    entry.rename(target / entry.name)
            shutil.rmtree(old)
        else:
            scratch.replace(target)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def discard_partial(target: Path) -> None:
    """Remove what killed writers of `target` left. The caller must be its only writer."""
    for scratch in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()


@contextmanager
def locked(folder: Path, doing: str) -> Iterator[None]:
    """For the one process that writes to `folder`. The lock dies with it, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise MercuryError(f"another command is {doing} in {folder}") from error
    try:
        yield
    finally:
        lock.release()


def made_once(target: Path, write: Callable[[Path], object]) -> Path:
    """A file in a cache. Of the processes that want it, one writes it and the others wait."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.exists():
                discard_partial(target)
                with replacing(target) as scratch:
                    write(scratch)
    return target
