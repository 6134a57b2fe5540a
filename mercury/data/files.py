"""Find a user's files and open them as text, whatever their encoding or compression."""

import codecs
import glob
import gzip
import hashlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from mercury.errors import MercuryError, first_line

FileFormat = Literal["text", "json", "table", "parquet"]

# The longest record or document. Each is held in memory and tokenised whole.
MAX_CHARACTERS = 2**24

_FORMAT_OF_SUFFIX: dict[str, FileFormat] = {
    ".txt": "text",
    ".md": "text",
    ".csv": "table",
    ".tsv": "table",
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}
_UNSUPPORTED_SUFFIXES = ".arrow .xlsx .xls .ods .docx .pdf .zip .tar .zst .bz2 .xz".split()
# In a folder, such a file describes the data. `LICENSE_MIT.txt` does, and `license_plates.csv` not.
_METADATA_NAME = re.compile(
    r"(?:readme|licen[cs]e|dataset_infos?)(?:\..*|[-_].*\.(?:txt|md))", re.IGNORECASE
)
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"


def find_files(name: str | Path) -> list[Path]:
    """Return the files that `name` stands for, in order of name.

    It may be one file, a folder (whose data files are found at any depth) or a glob pattern.
    """
    path = Path(name)
    is_pattern = any(wildcard in str(name) for wildcard in "*?[")
    if path.is_dir():
        candidates = [file for file in path.rglob("*") if _is_data_file(file.relative_to(path))]
        message_if_none = f"{path} holds no file that ends in {', '.join(_FORMAT_OF_SUFFIX)}"
    elif is_pattern and not path.exists():
        # `Path.glob` takes no absolute pattern.
        candidates = [Path(match) for match in glob.glob(str(name), recursive=True)]  # noqa: PTH207
        message_if_none = f"no file matches {name}"
    else:
        return [path]
    files = sorted(file for file in candidates if file.is_file())
    if not files:
        raise MercuryError(message_if_none)
    return files


def same_file(first: object, second: object) -> bool:
    """Return whether two settings spell one path, as `toy`, `toy/` and `./toy` do."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    return os.path.realpath(first) == os.path.realpath(second)


def _is_data_file(relative_path: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in relative_path.parts)
    is_metadata = _METADATA_NAME.fullmatch(relative_path.name)
    return _suffix(relative_path) in _FORMAT_OF_SUFFIX and not is_hidden and not is_metadata


def _suffix(path: Path) -> str:
    """Return the suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_format(path: Path, encoding: str | None = None) -> FileFormat:
    """Return a file's format by its suffix. A text file that starts like JSON records is JSON."""
    suffix = _suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise MercuryError(f"{path}: {suffix} files are not read; use text, JSON, CSV or Parquet")
    by_suffix = _FORMAT_OF_SUFFIX.get(suffix, "text")
    if by_suffix != "text":
        return by_suffix
    with open_text(path, encoding) as file:
        start_without_spaces = "".join(file.read(256).split())
    return "json" if start_without_spaces.startswith(('{"', '[{"')) else "text"


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with explain_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lines_of(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines with their line ends. One that is too long is refused half read."""
    with open_text(path, encoding) as file:
        line_number = 0
        while line := file.readline(MAX_CHARACTERS + 1):
            line_number += 1
            if len(line) > MAX_CHARACTERS:
                raise too_long_error(f"{path}:{line_number}")
            if "\0" in line:
                raise MercuryError(
                    f"{path}:{line_number}: null bytes; is this text in UTF-8 or UTF-16?"
                )
            # Where files were concatenated, the mark of each later one starts a line.
            yield line.removeprefix(_BYTE_ORDER_MARK)


def too_long_error(location: str, max_characters: int | None = None) -> MercuryError:
    """Return the error for a record at `location` (a file and a line) that is over the limit."""
    limit = max_characters or MAX_CHARACTERS
    return MercuryError(f"{location}: a row or document may have at most {limit:,} characters")


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file, undoing gzip and CRLF. With no `encoding`, it is UTF-8 or marked UTF-16."""
    with explain_read_errors(path, encoding), _as_text(path.open("rb"), encoding) as file:
        yield file


def read_standard_input(encoding: str | None = None) -> str:
    """Return what was piped to this process, read as `open_text` reads a file."""
    with explain_read_errors(Path("standard input"), encoding):
        raw: Any = io.BytesIO(sys.stdin.buffer.read())
        with _as_text(io.BufferedReader(raw), encoding) as file:
            return file.read()


@contextmanager
def _as_text(raw: io.BufferedReader, encoding: str | None) -> Iterator[TextIO]:
    with raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
        is_utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        try:
            file = io.TextIOWrapper(stream, encoding or ("utf-16" if is_utf16 else "utf-8-sig"))
        except LookupError as error:
            raise MercuryError(f"unknown encoding '{encoding}'") from error
        with file:
            yield file


@contextmanager
def explain_read_errors(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turn the errors of reading `path` into one-line errors that name it."""
    try:
        yield
    except FileNotFoundError as error:
        raise MercuryError(f"no such file: {path}") from error
    except UnicodeError as error:
        raise MercuryError(
            f"{path} is not {encoding or 'UTF-8 or UTF-16'} text; give its encoding, such as"
            " encoding=gb18030 (in training data.encoding, in a task task.encoding)"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error


def cache_path(folder: Path, identity: object, suffix: str) -> Path:
    """Return the path of a cache file, whose name is a hash of `repr(identity)`.

    `identity` must hold all that the file's content depends on, so that a stale file is never read.
    """
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    return folder / (digest[:32] + suffix)
