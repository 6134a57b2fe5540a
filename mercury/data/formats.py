"""A streaming reader for each format of file: plain text, JSON, CSV or TSV, and Parquet.

Each yields pairs of a location, such as `data.jsonl:12`, and the record that starts there. None
holds a whole file in memory.
"""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mercury.data.files import (
    MAX_CHARACTERS,
    explain_read_errors,
    lines_of,
    open_text,
    too_long_error,
)
from mercury.errors import MercuryError, first_line

LocatedRecords = Iterator[tuple[str, Any]]

_CHUNK_CHARACTERS = 2**16  # Text and JSON are read this much at a time.

_JSON_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
# A JSON error this near the end of the buffer may be a literal or an escape that was cut in two.
_TRUNCATION_MARGIN = 16

_DELIMITERS = (",", ";", "\t", "|")
_MAX_HEADER_LINE = 50
# An error lists the expected columns if they are as few as a task's. Training accepts many more.
_MAX_COLUMNS_LISTED = 8

_PARQUET_BATCH_SIZE = 256


def text_documents(path: Path, separator: str | None) -> LocatedRecords:
    """Yield each document of a text file as `{"text": document}`.

    Documents end at `separator`, in which a backslash and an n stand for a line end. Without one
    they end at blank lines, or at every line if the file is a single paragraph.
    """
    if separator:
        separator = separator.replace("\\n", "\n")
        lines = lines_of(path)
    else:
        separator = "\n\n" if _has_several_paragraphs(path) else "\n"
        lines = ("\n" if line.isspace() else line for line in lines_of(path))
    unfinished = ""
    line_number = 1
    # The separator at the end finishes the last document.
    for chunk in itertools.chain(_join_into_chunks(lines), [separator]):
        *documents, unfinished = (unfinished + chunk).split(separator)
        for document in documents:
            if len(document) > MAX_CHARACTERS:
                raise too_long_error(f"{path}:{line_number}")
            if document.strip():
                yield f"{path}:{line_number}", {"text": document.strip()}
            line_number += (document + separator).count("\n")
        if len(unfinished) > MAX_CHARACTERS:
            raise too_long_error(f"{path}:{line_number}")


def _has_several_paragraphs(path: Path) -> bool:
    paragraphs = 0
    for is_blank, _ in itertools.groupby(lines_of(path), str.isspace):
        if not is_blank:
            paragraphs += 1
        if paragraphs > 1:
            return True
    return False


def _join_into_chunks(lines: Iterable[str]) -> Iterator[str]:
    """Join lines, so that a long document is not searched for its end once for every line."""
    chunk = []
    size = 0
    for line in lines:
        chunk.append(line)
        size += len(line)
        if size >= _CHUNK_CHARACTERS:
            yield "".join(chunk)
            chunk = []
            size = 0
    yield "".join(chunk)


def json_values(path: Path, max_characters: int | None = None) -> LocatedRecords:
    """Yield the values of a JSONL file or of a JSON array. A value may span several lines."""
    max_characters = max_characters or MAX_CHARACTERS
    decoder = json.JSONDecoder(strict=False)
    buffer = ""
    offset = 0  # All of `buffer` before this has been parsed.
    line_number = 1
    in_array = False
    with open_text(path) as file:
        while True:
            separators = _JSON_SEPARATORS.match(buffer, offset)
            assert separators is not None  # The pattern matches the empty string.
            line_number += buffer.count("\n", offset, separators.end())
            offset = separators.end()
            if buffer.startswith("]" if in_array else "[", offset):
                offset += 1
                in_array = not in_array
                continue

            location = f"{path}:{line_number}"
            try:
                value, end = decoder.raw_decode(buffer, offset)
            except json.JSONDecodeError as error:
                num_unparsed = len(buffer) - offset
                if _may_be_truncated(error):
                    if num_unparsed > max_characters:
                        raise too_long_error(location, max_characters) from error
                    # The buffer at least doubles, so a long value is parsed only a few times.
                    if more := file.read(max(_CHUNK_CHARACTERS, num_unparsed)):
                        buffer = buffer[offset:] + more
                        offset = 0
                        continue
                if num_unparsed == 0 and not in_array:
                    return
                cause = error.msg if num_unparsed else "the array is not closed"
                raise MercuryError(f"{location}: not valid JSON ({cause})") from error
            except (RecursionError, ValueError) as error:
                raise MercuryError(f"{location}: {first_line(error):.100}") from error

            if end - offset > max_characters:
                raise too_long_error(location, max_characters)
            if _ESCAPED_SURROGATE.search(buffer, offset, end) and _has_lone_surrogate(value):
                raise MercuryError(f"{location}: half of a surrogate pair is not text")
            yield location, value
            line_number += buffer.count("\n", offset, end)
            offset = end


def _may_be_truncated(error: json.JSONDecodeError) -> bool:
    """A value that the buffer cuts off fails near the buffer's end, or in its last string."""
    return error.pos > len(error.doc) - _TRUNCATION_MARGIN or error.msg.startswith("Unterminated")


def _has_lone_surrogate(value: Any) -> bool:
    """The decoder joins each pair of surrogates into a character, so any that is left is alone."""
    return _SURROGATE.search(json.dumps(value, ensure_ascii=False)) is not None


class _Header(NamedTuple):
    """One line of a table, split at one delimiter into the names of its columns."""

    line_number: int
    delimiter: str
    columns: list[str]


def table_rows(path: Path, known_columns: Collection[str]) -> LocatedRecords:
    """Yield the records of a CSV or TSV file. `known_columns` (in lower case) find its header."""
    lines = lines_of(path)
    first_lines = list(itertools.islice(lines, _MAX_HEADER_LINE))
    if _all_blank(first_lines):
        return
    csv.field_size_limit(MAX_CHARACTERS)
    header = _find_header(path, first_lines, known_columns)
    # A space after a delimiter is padding if the header has one. Otherwise it is part of the cell.
    is_padded = f"{header.delimiter} " in first_lines[header.line_number - 1]
    body = itertools.chain(first_lines[header.line_number :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    header_cells = _normalise(header.columns)
    while True:
        location = f"{path}:{header.line_number + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long_error(location) from error
            raise MercuryError(f"{location}: a quote is out of place ({error})") from error
        if cells is None:
            return
        # The header comes again where files were concatenated.
        if _all_blank(cells) or _normalise(cells) == header_cells:
            continue
        if not _all_blank(cells[len(header.columns) :]):
            raise MercuryError(
                f"{location}: {len(cells)} cells under {len(header.columns)} headings;"
                f" put text that holds {header.delimiter!r} in quotes"
            )
        named_cells = zip(header.columns, cells, strict=False)
        yield location, {column: cell for column, cell in named_cells if column}


def _find_header(path: Path, first_lines: list[str], known_columns: Collection[str]) -> _Header:
    """Return the line and the delimiter that give the most known columns. The first wins a tie."""
    expected_delimiter = "\t" if ".tsv" in path.name.lower() else ","
    delimiters = (expected_delimiter, *_DELIMITERS)
    candidates = [
        _Header(line_number, delimiter, _split_line(line, delimiter))
        for line_number, line in enumerate(first_lines, 1)
        if line.strip()
        for delimiter in delimiters
    ]

    def known_in(candidate: _Header) -> list[str]:
        return [column for column in _normalise(candidate.columns) if column in known_columns]

    header = max(candidates, key=lambda candidate: len(set(known_in(candidate))))
    known = known_in(header)
    if not known:
        splits_of_first_line = candidates[: len(delimiters)]
        widest = max(splits_of_first_line, key=lambda candidate: len(candidate.columns))
        if len(known_columns) <= _MAX_COLUMNS_LISTED:
            advice = ", ".join(known_columns)
        else:
            advice = "the usual, or name them in data.columns or prompt_column"
        raise MercuryError(
            f"{path}:{widest.line_number}: no column is a known one; found {widest.columns!r:.200}."
            f" Rename them to {advice}"
        )
    repeated = [column for column in known if known.count(column) > 1]
    if repeated:
        raise MercuryError(f"{path}:{header.line_number}: two columns are named '{repeated[0]}'")
    return header


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _normalise(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _all_blank(texts: list[str]) -> bool:
    return not any(text.strip() for text in texts)


def parquet_rows(path: Path, max_characters: int | None = None) -> LocatedRecords:
    """Yield the records of a Parquet file. `max_characters` limits each cell of text."""
    import pyarrow
    import pyarrow.parquet

    max_characters = max_characters or MAX_CHARACTERS
    try:
        with explain_read_errors(path), pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(_PARQUET_BATCH_SIZE)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                location = f"{path}: row {number}"
                texts = (cell for cell in record.values() if isinstance(cell, str))
                if any(len(text) > max_characters for text in texts):
                    raise too_long_error(location, max_characters)
                yield location, record
    except pyarrow.ArrowException as error:
        raise MercuryError(f"cannot read {path}: {first_line(error):.160}") from error
