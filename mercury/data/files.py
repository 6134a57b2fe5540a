"""Read a user's file as text or as rows. Training data, prompts and tasks all come through here."""

import codecs
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from mercury.errors import MercuryError, first_line

Parsed = TypeVar("Parsed")
Fields = dict[str, Any]

_TABLES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}


def holds_rows(path: Path) -> bool:
    """Whether `path` is JSON rows rather than plain text."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLES:
        raise MercuryError(f"{path}: {suffix} files are not supported; use text, JSONL or JSON")
    if suffix in (".jsonl", ".json", ".ndjson"):
        return True
    with _opened(path) as file:
        return file.read(256).lstrip().startswith(('{"', '[{"'))


def read_text(path: Path) -> str:
    with _opened(path) as file:
        text = file.read()
    if "\0" in text:
        raise MercuryError(f"{path} is not a text file: it holds null bytes")
    return text


def read_rows(path: Path, parse: Callable[[Fields], Parsed]) -> Iterator[Parsed]:
    """`parse` each object of a JSONL file or a JSON array. Its errors gain the file and line."""
    empty = True
    for place, row in _objects(path):
        try:
            if not isinstance(row, dict):
                raise MercuryError(f"expected a JSON object, got {row!r:.40}")
            parsed = parse(row)
        except MercuryError as error:
            raise MercuryError(f"{place}: {error}") from error
        empty = False
        yield parsed
    if empty:
        raise MercuryError(f"{path} has no rows")


def field(row: Fields, name: str) -> Any:
    """`row[name]`, whatever the case of its key, or None."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if key.strip().lower() == name), None)


def text_field(row: Fields, name: str) -> str:
    value = field(row, name)
    if value is None:
        raise MercuryError(f"the row has no '{name}'; its keys are {list(row)}")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise MercuryError(f"'{name}' must be text, got {value!r:.40}")
    return str(value)


def file_hash(path: Path) -> str:
    with _explained(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _objects(path: Path) -> Iterator[tuple[str, Any]]:
    with _opened(path) as file:
        started = False
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if not started and line.lstrip().startswith("["):
                for index, row in enumerate(_parse(line + file.read(), path, number), 1):
                    yield f"{path}: item {index}", row
                return
            started = True
            yield f"{path}:{number}", _parse(line.rstrip("\n"), path, number)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text, strict=False)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        place = f"{path}:{line + error.lineno - 1}"
        raise MercuryError(f"{place}: not valid JSON ({error.msg})") from error
    except UnicodeEncodeError as error:
        raise MercuryError(f"{path}:{line}: half of a surrogate pair is not text") from error
    return value


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """Gzip, a byte-order mark, UTF-16 and CRLF are all undone."""
    with _explained(path), path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig") as file:
            yield file


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MercuryError(f"no such file: {path}") from error
    except IsADirectoryError as error:
        raise MercuryError(f"{path} is a folder; give a file") from error
    except UnicodeError as error:
        raise MercuryError(f"{path} is not UTF-8 or UTF-16 text; convert it to UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
