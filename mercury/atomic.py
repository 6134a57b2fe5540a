"""Write a file or a folder so that a crash leaves the old one or the new one, never half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
