"""Write a file of lines that take long to make, so that an interrupted command can go on."""

import fcntl
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from mercury.atomic import replacing
from mercury.errors import MercuryError

logger = logging.getLogger(__name__)


def write_resumably(
    target: Path, identity: str, lines_after: Callable[[int], Iterator[bytes]]
) -> None:
    """Write all the lines to `target`. `lines_after(n)` yields those that follow the first n.

    Until the last is made, they are kept in `TARGET.unfinished`, below a line with `identity`. A
    later call with the same identity makes only the rest.
    """
    if target.exists() and not target.is_file():  # A pipe or a device has nothing to resume.
        with target.open("wb") as file:
            file.writelines(lines_after(0))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    journal = target.with_name(f"{target.name}.unfinished")
    header = f"{identity}\n".encode()
    with journal.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise MercuryError(f"another command is writing {target}") from error
        file.seek(0)
        first_line = file.readline()
        done = [line for line in file if line.endswith(b"\n")] if first_line == header else []
        if done:
            logger.info("%s has %d rows already", journal, len(done))
        elif first_line not in (b"", header):
            logger.warning("warning: %s is from other settings, and is started again", journal)
        if first_line == header:
            file.truncate(len(header) + sum(map(len, done)))  # A kill may have cut the last line.
        else:
            file.truncate(0)
            file.write(header)
        for line in lines_after(len(done)):
            file.write(line)
            file.flush()
        file.seek(0)
        with replacing(target) as scratch, scratch.open("wb") as finished:
            finished.writelines(itertools.islice(file, 1, None))
        journal.unlink()
