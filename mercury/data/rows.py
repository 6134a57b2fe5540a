"""The one reader of users' files, for training data, prompts, tasks and predictions alike.

A record is one row of a file, as a dict from column name to value. The functions for its fields
ignore the letter case of a name, and their errors say what is wrong with the value.
"""

import ast
import contextlib
import decimal
import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mercury.data import formats, tables
from mercury.data.files import file_format, find_files
from mercury.errors import MercuryError

logger = logging.getLogger(__name__)

Parsed = TypeVar("Parsed")
Fields = dict[str, Any]


def read_rows(
    name: str | Path,
    parse: Callable[[Fields], Parsed],
    columns: Collection[str],
    separator: str | None = None,
    max_characters: int | None = None,
    encoding: str | None = None,
    note: Callable[[str], None] = logger.info,
) -> Iterator[Parsed]:
    """Yield `parse(record)` for each record of a file, a folder or a glob pattern.

    Args:
        parse: A `MercuryError` that it raises gains the record's file and line.
        columns: The columns that `parse` knows, in lower case. They identify a table's header.
        separator: What ends a document of plain text. Each document is a record with `text`.
        max_characters: The limit on a JSON record or a Parquet cell, if not the default.
        encoding: The encoding of text files, if it is not UTF-8 or UTF-16.
        note: It is told of each guess about a file's layout.
    """
    is_empty = True
    for path in find_files(name):
        for location, record in _read_file(
            path, columns, separator, max_characters, encoding, note
        ):
            if not isinstance(record, dict):
                raise MercuryError(f"{location}: expected a JSON object, got {record!r:.40}")
            try:
                parsed = parse(record)
            except MercuryError as error:
                raise MercuryError(f"{location}: {error}") from error
            is_empty = False
            yield parsed
    if is_empty:
        raise MercuryError(f"{name} has no rows")


def _read_file(
    path: Path,
    columns: Collection[str],
    separator: str | None,
    max_characters: int | None,
    encoding: str | None,
    note: Callable[[str], None],
) -> formats.LocatedRecords:
    format_name = file_format(path, encoding)
    if format_name == "text":
        return formats.text_documents(path, separator, encoding, note)
    if separator is not None:
        raise MercuryError(f"a separator applies to plain text, and {path} holds rows")
    if format_name == "table":
        return tables.table_rows(path, columns, encoding, note)
    if format_name == "json":
        return formats.json_values(path, max_characters, encoding)
    return formats.parquet_rows(path, max_characters)


def field(record: Fields, name: str) -> Any:
    """Return `record[name]`, whatever the letter case of its key, or None if it is null or NaN."""
    key = key_of(record, name)
    value = None if key is None else record[key]
    return None if isinstance(value, float) and math.isnan(value) else value


def key_of(record: Fields, name: str) -> str | None:
    """Return `name` as the record spells it, or None if it has no such column."""
    if name in record:
        return name
    return next((key for key in record if key.strip().lower() == name.lower()), None)


def missing(record: Fields, name: str) -> MercuryError:
    """Return the error for a record that lacks the field `name`."""
    filled = [key for key, value in record.items() if value not in (None, "")]
    return MercuryError(f"the row has no '{name}'; it has {filled}")


def text_field(record: Fields, name: str) -> str:
    """Return a required field as text."""
    value = field(record, name)
    if value is None:
        raise missing(record, name)
    return as_text(value, name)


def as_text(value: Any, name: str) -> str:
    """Return a value of the column `name` as text. A number or a boolean is spelt out."""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float | decimal.Decimal) and math.isfinite(value):
        return format(decimal.Decimal(str(value)), "f")  # 0.00001, and not 1e-05
    if not isinstance(value, str | int):
        raise MercuryError(f"'{name}' must be text, got {value!r:.40}")
    return str(value)


def list_field(record: Fields, name: str) -> list[str]:
    """Return a field that is a list of texts, or an empty list if the record lacks it."""
    values = parse_json_cell(field(record, name)) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise MercuryError(f"'{name}' must be a list of texts, got {values!r:.40}")
    return values


def parse_json_cell(value: Any) -> Any:
    """Parse a field that should be a list, since a table can hold one only as JSON text.

    An empty cell gives None, and a value that is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    with contextlib.suppress(RecursionError, ValueError):
        return json.loads(value) if value else None
    with contextlib.suppress(RecursionError, ValueError, SyntaxError, MemoryError, TypeError):
        # pandas writes a list as Python prints it. NumPy's has no commas, so Python would join it.
        if not re.search(r"""['"]\s+['"]""", value):
            return json.loads(json.dumps(ast.literal_eval(value)))
    raise MercuryError(f"expected a list in JSON, got {value!r:.40}")


def json_line(record: Any, indent: int | None = None) -> bytes:
    """Return `record` as a line of JSON in UTF-8, in which text of any script is readable."""
    text = json.dumps(record, ensure_ascii=False, indent=indent, default=str)
    # Python's `splitlines` would end a line at these, and UTF-8 has no lone surrogate.
    text = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda x: f"\\u{ord(x[0]):04x}", text)
    return f"{text}\n".encode()
