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
    """Yield a temporary path beside `target`, and then move what was written there into place.

    If the body raises, `target` is left as it was. When a folder is replaced, entries that only
    the old one has, such as a user's notes, move into the new one.
    """
    target = target.resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        yield target  # A device or a pipe cannot be replaced, so it is written to directly.
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield temporary
        _flush_to_disk(temporary)
        if temporary.is_dir() and target.is_dir():
            _replace_folder(target, temporary)
        else:
            temporary.replace(target)
    finally:
        _remove(temporary)


def _flush_to_disk(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes that were renamed."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _replace_folder(target: Path, new: Path) -> None:
    # A folder cannot be renamed over one that has entries, so the old one is moved aside first.
    old = target.rename(new.with_suffix(".old"))
    new.rename(target)
    for entry in old.iterdir():
        if not (target / entry.name).exists():
            entry.rename(target / entry.name)
    shutil.rmtree(old)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard_partial(target: Path) -> None:
    """Remove what killed writers of `target` left behind. The caller must be its only writer."""
    for temporary in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        _remove(temporary)


@contextmanager
def locked(folder: Path, doing: str) -> Iterator[None]:
    """Make this process the only writer of `folder`, or raise at once if another one is.

    `doing`, such as "training", is for the error message. The operating system releases the lock
    when the process ends, even if it is killed.
    """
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
    """Return the cached file `target`, after calling `write` to make it if it is missing.

    If several processes want it at once, one writes it and the others wait.
    """
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            discard_partial(target)
            with replacing(target) as temporary:
                write(temporary)
    return target
