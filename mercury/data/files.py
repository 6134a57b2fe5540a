"""Find a user's files and open them as text, whatever their encoding or compression."""

import codecs
import glob
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from mercury.errors import MercuryError, first_line

Kind = Literal["text", "json", "table", "parquet"]

MOST_CHARACTERS = 2**24  # in a row or a document, each of which is held and tokenised whole

_KINDS: dict[str, Kind] = {".txt": "text", ".md": "text", ".csv": "table", ".tsv": "table"}
_KINDS |= {".jsonl": "json", ".json": "json", ".ndjson": "json", ".parquet": "parquet"}
_UNREAD = {
    ".arrow",
    ".xlsx",
    ".xls",
    ".ods",
    ".docx",
    ".pdf",
    ".zip",
    ".tar",
    ".zst",
    ".bz2",
    ".xz",
}
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info")


def find_files(name: str | Path) -> list[Path]:
    """A file, the data files at any depth of a folder, or the matches of a pattern, in order."""
    path = Path(name)
    if path.is_dir():
        files = [
            file
            for file in path.rglob("*")
            if _suffix(file) in _KINDS
            and not file.name.lower().startswith(_ABOUT_THE_DATA)
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        cause = f"{path} holds no file that ends in {', '.join(_KINDS)}"
    elif path.exists() or not any(sign in str(name) for sign in "*?["):
        return [path]
    else:
        files = list(map(Path, glob.glob(str(name), recursive=True)))  # noqa: PTH207 (absolute)
        cause = f"no file matches {name}"
    if not (files := sorted(filter(Path.is_file, files))):
        raise MercuryError(cause)
    return files


def kind_of(path: Path) -> Kind:
    """By its name, except that JSON rows are known under any."""
    if (suffix := _suffix(path)) in _UNREAD:
        raise MercuryError(f"{path}: {suffix} files are not read; use text, JSON, CSV or Parquet")
    if (kind := _KINDS.get(suffix, "text")) != "text":
        return kind
    with opened(path) as file:
        start = "".join(file.read(256).split())
    return "json" if start.startswith(('{"', '[{"')) else "text"


def file_hash(path: Path) -> str:
    with explained(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lines_of(path: Path) -> Iterator[str]:
    """With their line ends. One that is too long is refused before the rest of it is read."""
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
            if len(line) > MOST_CHARACTERS:
                raise too_long(f"{path}:{number}")
            if "\0" in line:
                raise MercuryError(f"{path}:{number}: null bytes; is this text in UTF-8 or UTF-16?")
            yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def too_long(place: str, most: int | None = None) -> MercuryError:
    most = most or MOST_CHARACTERS
    return MercuryError(f"{place}: a row or document may have at most {most:,} characters")


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Gzip, a byte-order mark, UTF-16 and CRLF are all undone."""
    with explained(path), path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig") as file:
            yield file


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MercuryError(f"no such file: {path}") from error
    except UnicodeError as error:
        raise MercuryError(f"{path} is not UTF-8 or UTF-16 text; convert it to UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def cached(folder: Path, identity: object, suffix: str) -> Path:
    """A file named after all that its content depends on, so that a stale one is never read."""
    return folder / (hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix)
