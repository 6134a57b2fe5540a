"""Write a file or a folder so that a crash leaves the old one or the new one, never half of one."""

import glob
import os
import re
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
    _clean_up_after_dead_writers(target)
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


@contextmanager
def write_errors_explained(target: Path) -> Iterator[None]:
    """Raise `OSError` for a full disk, which the libraries written in Rust report in other ways."""
    try:
        yield
    except Exception as error:
        if code := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):
            number = int(code[1] or code[2])
            raise OSError(number, os.strerror(number), str(target)) from error
        raise


def _clean_up_after_dead_writers(target: Path) -> None:
    """Remove the temporary files of killed processes, and restore a folder that one moved aside."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.(\d{{1,9}})\.(partial|old)")
    for path in target.parent.glob(f".{glob.escape(target.name)}.*"):
        match = pattern.fullmatch(path.name)
        if match is None or _is_another_process(int(match[1])):
            continue
        if match[2] == "partial":
            _remove(path)
        elif target.exists():
            _keep_other_entries(path, target)
        else:
            path.rename(target)


def _is_another_process(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return pid != os.getpid()  # In a container, a killed run may have had this very number.


def _flush_to_disk(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes that were renamed."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _replace_folder(target: Path, new: Path) -> None:
    # A folder cannot be renamed over one that has entries, so the old one is moved aside first.
    old = target.rename(new.with_suffix(".old"))
    new.rename(target)
    _keep_other_entries(old, target)


def _keep_other_entries(old: Path, target: Path) -> None:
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

    If several processes want it at once, one writes it and the others wait. Its size is recorded
    beside it, so a file that was cut short, as by a copy to a full disk, is made again.
    """
    size_record = Path(f"{target}.size")

    def is_whole() -> bool:
        if not size_record.exists():  # A file of the first release has no record.
            return target.exists()
        return target.exists() and size_record.read_bytes() == b"%d" % target.stat().st_size

    if is_whole():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not is_whole():
            discard_partial(target)
            with replacing(target) as temporary:
                write(temporary)
                size_record.write_text(str(temporary.stat().st_size))
    return target
