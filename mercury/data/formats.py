"""A reader for each kind of file. Each yields places and rows, and holds one row at a time."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mercury.data.files import MOST_CHARACTERS, explained, lines_of, opened, too_long
from mercury.errors import MercuryError, first_line

Placed = Iterator[tuple[str, Any]]

_PIECE = 2**16  # characters read at a time
_HEADER_LINES = 50  # how far down a table's header may be
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MOST_LISTED = 8  # columns that a task reads; more are the usual names of any row


def text_documents(path: Path, separator: str | None) -> Placed:
    """Documents end at `separator`. Without one they end at blank lines, or else at every line."""
    if separator:
        ending = separator.replace("\\n", "\n")
    else:
        filled = (full for full, _ in itertools.groupby(lines_of(path), str.isspace) if not full)
        ending = "\n\n" if len(list(itertools.islice(filled, 2))) > 1 else "\n"
    lines = (line if separator or not line.isspace() else "\n" for line in lines_of(path))
    pending, first = "", 1
    for piece in itertools.chain(_pieces(lines), [ending]):
        *documents, pending = (pending + piece).split(ending)
        for document in documents:
            if len(document) > MOST_CHARACTERS:
                raise too_long(f"{path}:{first}")
            if document.strip():
                yield f"{path}:{first}", {"text": document.strip()}
            first += (document + ending).count("\n")
        if len(pending) > MOST_CHARACTERS:
            raise too_long(f"{path}:{first}")


def _pieces(lines: Iterator[str]) -> Iterator[str]:
    """Lines joined into long runs, so that a long document is searched few times."""
    run, size = [], 0
    for line in lines:
        run.append(line)
        if (size := size + len(line)) >= _PIECE:
            yield "".join(run)
            run, size = [], 0
    yield "".join(run)


def json_values(path: Path, most: int | None = None) -> Placed:
    """The values of JSONL or of an array, on one line each or on several."""
    decoder, most = json.JSONDecoder(strict=False), most or MOST_CHARACTERS
    with opened(path) as file:
        text, at, line, in_array = "", 0, 1, False
        while True:
            start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if text.startswith("]" if in_array else "[", at):
                at, in_array = at + 1, not in_array
                continue
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # A value that is cut off fails at the end of the text, or in its last string.
                cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if cut and len(text) - at > most:
                    raise too_long(f"{path}:{line}", most) from error
                if cut and (more := file.read(max(_PIECE, len(text) - at))):
                    text, at = text[at:] + more, 0
                    continue
                if at == len(text) and not in_array:
                    return
                cause = error.msg if at < len(text) else "the array is not closed"
                raise MercuryError(f"{path}:{line}: not valid JSON ({cause})") from error
            except (RecursionError, ValueError) as error:
                raise MercuryError(f"{path}:{line}: {first_line(error):.100}") from error
            if end - at > most:
                raise too_long(f"{path}:{line}", most)
            if _SURROGATE.search(text, at, end) and not _is_text(value):
                raise MercuryError(f"{path}:{line}: half of a surrogate pair is not text")
            yield f"{path}:{line}", value
            line, at = line + text.count("\n", at, end), end


def _is_text(value: Any) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))


def table_rows(path: Path, names: Collection[str]) -> Placed:
    """CSV or TSV. The header is the line, under any delimiter, that has the most of `names`."""
    lines = lines_of(path)
    top = list(itertools.islice(lines, _HEADER_LINES))
    if not any(map(str.strip, top)):
        return
    csv.field_size_limit(MOST_CHARACTERS)
    skipped, delimiter, header = _header(path, top, names)
    padded = f"{delimiter} " in top[skipped - 1]  # else a cell's leading space is part of its text
    body = itertools.chain(top[skipped:], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=padded, strict=True)
    headings = _names(header)
    while True:
        place = f"{path}:{skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from error
            raise MercuryError(f"{place}: a quote is out of place ({error})") from error
        if cells is None:
            return
        if not any(map(str.strip, cells)) or _names(cells) == headings:
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise MercuryError(
                f"{place}: {len(cells)} cells under {len(header)} headings;"
                f" put text that holds {delimiter!r} in quotes"
            )
        yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _header(path: Path, top: list[str], names: Collection[str]) -> tuple[int, str, list[str]]:
    """The lines up to and with the header, the delimiter, and the headings."""
    own = "\t" if ".tsv" in path.name.lower() else ","
    candidates = [
        (
            number,
            delimiter,
            _cells(line, delimiter),
        )
        for number, line in enumerate(top, 1)
        if line.strip()
        for delimiter in (own, *",;\t|")
    ]
    best = max(candidates, key=lambda candidate: len(set(_names(candidate[2])) & set(names)))
    known = [name for name in _names(best[2]) if name in names]
    if not known:
        widest = max(candidates[:5], key=lambda candidate: len(candidate[2]))
        few = len(names) <= _MOST_LISTED
        listed = (
            ", ".join(names) if few else "the usual, or name them in data.columns or prompt_column"
        )
        raise MercuryError(
            f"{path}:{widest[0]}: no column is a known one; found {widest[2]!r:.200}."
            f" Rename them to {listed}"
        )
    if repeated := [name for name in known if known.count(name) > 1]:
        raise MercuryError(f"{path}:{best[0]}: two columns are named '{repeated[0]}'")
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def parquet_rows(path: Path, most: int | None = None) -> Placed:
    import pyarrow
    import pyarrow.parquet

    most = most or MOST_CHARACTERS
    try:
        with explained(path), pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(len(cell) > most for cell in row.values() if isinstance(cell, str)):
                    raise too_long(f"{path}: row {number}", most)
                yield f"{path}: row {number}", row
    except pyarrow.ArrowException as error:
        raise MercuryError(f"cannot read {path}: {first_line(error):.160}") from error
