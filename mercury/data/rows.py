"""The one reader of users' rows. Training data, prompts, tasks and predictions come this way."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mercury.data import formats
from mercury.data.files import find_files, kind_of
from mercury.errors import MercuryError

Parsed = TypeVar("Parsed")
Fields = dict[str, Any]


def read_rows(
    name: str | Path,
    parse: Callable[[Fields], Parsed],
    columns: Collection[str],
    separator: str | None = None,
    most: int | None = None,
) -> Iterator[Parsed]:
    """`parse` each row of a file, a folder or a pattern. Its errors gain the file and line.

    `columns` are those that `parse` knows, in lower case, by which a table's header is found. A
    document of plain text is a row with `text`. `most` caps a row of JSON or Parquet.
    """
    empty = True
    for path in find_files(name):
        for place, row in _placed(path, columns, separator, most):
            try:
                if not isinstance(row, dict):
                    raise MercuryError(f"expected a JSON object, got {row!r:.40}")
                parsed = parse(row)
            except MercuryError as error:
                raise MercuryError(f"{place}: {error}") from error
            empty = False
            yield parsed
    if empty:
        raise MercuryError(f"{name} has no rows")


def _placed(
    path: Path, columns: Collection[str], separator: str | None, most: int | None
) -> formats.Placed:
    kind = kind_of(path)
    if kind == "text":
        return formats.text_documents(path, separator)
    if separator is not None:
        raise MercuryError(f"a separator applies to plain text, and {path} holds rows")
    if kind == "table":
        return formats.table_rows(path, columns)
    return formats.json_values(path, most) if kind == "json" else formats.parquet_rows(path, most)


def field(row: Fields, name: str) -> Any:
    """`row[name]`, whatever the case of its key, or None."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if key.strip().lower() == name.lower()), None)


def missing(row: Fields, name: str) -> MercuryError:
    filled = [key for key, value in row.items() if value not in (None, "")]
    return MercuryError(f"the row has no '{name}'; it has {filled}")


def text_field(row: Fields, name: str) -> str:
    value = field(row, name)
    if value is None:
        raise missing(row, name)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise MercuryError(f"'{name}' must be text, got {value!r:.40}")
    return str(value)


def list_field(row: Fields, name: str) -> list[str]:
    """Texts, or none if the row has no such column."""
    values = unquoted(field(row, name)) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise MercuryError(f"'{name}' must be a list of texts, got {values!r:.40}")
    return values


def unquoted(value: Any) -> Any:
    """In a table, a list is a cell of JSON."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (RecursionError, ValueError) as error:
        raise MercuryError(f"expected a list in JSON, got {value!r:.40}") from error
