"""The one reader of users' files, for training data, prompts, tasks and predictions alike.

A record is one row of a file, as a dict from column name to value. The functions for its fields
ignore the letter case of a name, and their errors say what is wrong with the value.
"""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mercury.data import formats
from mercury.data.files import file_format, find_files
from mercury.errors import MercuryError

Parsed = TypeVar("Parsed")
Fields = dict[str, Any]


def read_rows(
    name: str | Path,
    parse: Callable[[Fields], Parsed],
    columns: Collection[str],
    separator: str | None = None,
    max_characters: int | None = None,
) -> Iterator[Parsed]:
    """Yield `parse(record)` for each record of a file, a folder or a glob pattern.

    Args:
        parse: A `MercuryError` that it raises gains the record's file and line.
        columns: The columns that `parse` knows, in lower case. They identify a table's header.
        separator: What ends a document of plain text. Each document is a record with `text`.
        max_characters: The limit on a JSON record or a Parquet cell, if not the default.
    """
    is_empty = True
    for path in find_files(name):
        for location, record in _read_file(path, columns, separator, max_characters):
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
    path: Path, columns: Collection[str], separator: str | None, max_characters: int | None
) -> formats.LocatedRecords:
    format_name = file_format(path)
    if format_name == "text":
        return formats.text_documents(path, separator)
    if separator is not None:
        raise MercuryError(f"a separator applies to plain text, and {path} holds rows")
    if format_name == "table":
        return formats.table_rows(path, columns)
    if format_name == "json":
        return formats.json_values(path, max_characters)
    return formats.parquet_rows(path, max_characters)


def field(record: Fields, name: str) -> Any:
    """Return `record[name]`, whatever the letter case of its key, or None if there is none."""
    if name in record:
        return record[name]
    for key, value in record.items():
        if key.strip().lower() == name.lower():
            return value
    return None


def missing(record: Fields, name: str) -> MercuryError:
    """Return the error for a record that lacks the field `name`."""
    filled = [key for key, value in record.items() if value not in (None, "")]
    return MercuryError(f"the row has no '{name}'; it has {filled}")


def text_field(record: Fields, name: str) -> str:
    """Return a required field as text. A number counts as text."""
    value = field(record, name)
    if value is None:
        raise missing(record, name)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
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
    try:
        return json.loads(value) if value else None
    except (RecursionError, ValueError) as error:
        raise MercuryError(f"expected a list in JSON, got {value!r:.40}") from error
