"""Streaming readers for plain text, JSON and Parquet. `tables.py` has the one for CSV and TSV.

Each yields pairs of a location, such as `data.jsonl:12`, and the record that starts there. None
holds a whole file in memory.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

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

_PARQUET_BATCH_SIZE = 256


def text_documents(
    path: Path, separator: str | None, encoding: str | None, note: Callable[[str], None]
) -> LocatedRecords:
    """Yield each document of a text file as `{"text": document}`.

    Documents end at `separator`, in which a backslash and an n stand for a line end. Without one
    they end at blank lines, or at every line if the file is a single paragraph. That is a guess,
    so `note` is told of it if any document has several lines.
    """
    is_guess = not separator
    lines = lines_of(path, encoding)
    if separator:
        separator = separator.replace("\\n", "\n")
    else:
        separator = "\n\n" if _has_several_paragraphs(path, encoding) else "\n"
        lines = ("\n" if line.isspace() else line for line in lines)
    unfinished = ""
    line_number = 1
    num_documents = num_lines = 0
    # The separator at the end finishes the last document.
    for chunk in itertools.chain(_join_into_chunks(lines), [separator]):
        *documents, unfinished = (unfinished + chunk).split(separator)
        for document in documents:
            if len(document) > MAX_CHARACTERS:
                raise too_long_error(f"{path}:{line_number}")
            if document.strip():
                num_documents += 1
                num_lines += document.strip().count("\n") + 1
                yield f"{path}:{line_number}", {"text": document.strip()}
            line_number += (document + separator).count("\n")
        if len(unfinished) > MAX_CHARACTERS:
            raise too_long_error(f"{path}:{line_number}")
    if is_guess and num_lines > num_documents:
        note(
            f"{path}: split {num_lines:,} lines into {num_documents:,} documents at blank lines;"
            " for one to a line, give separator='\\n' (in training data.separator, in a task"
            " task.separator)"
        )


def _has_several_paragraphs(path: Path, encoding: str | None) -> bool:
    paragraphs = 0
    for is_blank, _ in itertools.groupby(lines_of(path, encoding), str.isspace):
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


def json_values(
    path: Path, max_characters: int | None = None, encoding: str | None = None
) -> LocatedRecords:
    """Yield the values of a JSONL file or of a JSON array. A value may span several lines."""
    max_characters = max_characters or MAX_CHARACTERS
    # Python and pandas write a missing value as NaN, which JSON does not have.
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda x: None if x == "NaN" else x)
    buffer = ""
    offset = 0  # All of `buffer` before this has been parsed.
    line_number = 1
    in_array = False
    with open_text(path, encoding) as file:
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
