"""A streaming reader for CSV and TSV files, as people and spreadsheets save them.

The header is the first line that names a known column. Lines inside a quoted cell are never
considered, and a later line is taken only if what stands above it is not a table already.
"""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from mercury.data.files import MAX_CHARACTERS, lines_of, too_long_error
from mercury.data.formats import LocatedRecords
from mercury.errors import MercuryError

_DELIMITERS = (",", ";", "\t", "|")
_MAX_HEADER_LINE = 50
# An error lists the expected columns if they are as few as a task's. Training accepts many more.
_MAX_COLUMNS_LISTED = 8
# A spreadsheet puts a cell of a TSV file in quotes only if it holds one of these.
_NEEDS_QUOTES = re.compile(r'["\t\n,;]')
_NUMBER = re.compile(r"[-+.\deE]*")
# A quote opens a cell only at its start, so the 5" of a title opens none.
_OPEN_CELL = re.compile(r'(?:^|[,;\t|] ?)"(?:[^"]|"")*+\Z')
_CLOSED_CELL = re.compile(r'(?:^|(?<=[,;\t|])) ?"(?:[^"]|"")*+"')
_QUOTED_CELL = re.compile(r'(?:^|(?<=\t))"((?:[^"]|"")*+)"(?=[\t\n]|\Z)')


class _Header(NamedTuple):
    """The record that starts at one line of a table, split into the names of its columns."""

    line_number: int
    delimiter: str
    columns: list[str]


def table_rows(
    path: Path, known_columns: Collection[str], encoding: str | None, note: Callable[[str], None]
) -> LocatedRecords:
    """Yield the records of a CSV or TSV file. `known_columns` (in lower case) find its header."""
    first_lines = list(itertools.islice(lines_of(path, encoding), _MAX_HEADER_LINE))
    if _all_blank(first_lines):
        return
    csv.field_size_limit(MAX_CHARACTERS)
    header = _find_header(path, first_lines, known_columns)
    num_skipped = header.line_number - 1
    if not _all_blank(first_lines[:num_skipped]):
        note(f"{path}: the header is line {header.line_number}, and the lines above it are skipped")

    def lines() -> Iterator[str]:
        return itertools.islice(lines_of(path, encoding), num_skipped, None)

    has_quoting = header.delimiter != "\t" or _uses_quoting(path, header, lines(), note)
    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        # A space after a delimiter is padding if the header has one, and else part of the cell.
        skipinitialspace=f"{header.delimiter} " in first_lines[num_skipped],
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
    header_cells = _normalise(header.columns)
    while True:
        location = f"{path}:{header.line_number + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long_error(location) from error
            raise MercuryError(f"{location}: a quote is out of place ({error})") from error
        if cells is None:
            return
        # The header comes first, and again where files were concatenated.
        if _all_blank(cells) or _normalise(cells) == header_cells:
            continue
        if not _all_blank(cells[len(header.columns) :]):
            raise MercuryError(
                f"{location}: {len(cells)} cells under {len(header.columns)} headings;"
                f" put text that holds {header.delimiter!r} in quotes"
            )
        named_cells = zip(header.columns, cells, strict=False)
        yield location, {column: cell for column, cell in named_cells if column}


def _uses_quoting(
    path: Path, header: _Header, lines: Iterator[str], note: Callable[[str], None]
) -> bool:
    """Return whether a TSV file's quotes enclose cells, as a spreadsheet's do, or are plain text.

    Many programs write one row to a line with no quoting, and a cell may then start with a quote.
    """
    record_lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(recorded_lines(), delimiter="\t", strict=True)
    needs_quoting = spans_lines = False
    num_quoted = num_texts = 0
    try:
        for cells in reader:
            first_line = reader.line_num - len(record_lines)
            if len(record_lines) > 1 and all(
                _is_whole_row(record_lines[n], header) for n in (0, -1)
            ):
                raise MercuryError(
                    f"{path}:{header.line_number + first_line}: a quote opens a cell of"
                    f" {len(record_lines)} lines, each of whose ends could also be a row; save the"
                    " file as CSV or JSONL, which have no such ambiguity"
                )
            quoted = _QUOTED_CELL.findall("".join(record_lines))
            is_header = first_line == 0
            needs_quoting |= any(is_header or _NEEDS_QUOTES.search(cell) for cell in quoted)
            num_quoted += len(quoted)
            num_texts += 0 if is_header else sum(not _NUMBER.fullmatch(cell) for cell in cells)
            spans_lines |= len(record_lines) > 1
            record_lines.clear()
    except csv.Error:
        return spans_lines  # If it is true, reading the file reports the error with its line.
    is_quoted = needs_quoting or num_quoted >= num_texts  # Some programs quote every text.
    if num_quoted and not is_quoted:
        note(f"{path}: no cell needs its quotes, so they are read as part of the text")
    elif spans_lines and len(header.columns) == 1:
        note(f"{path}: lines between a pair of quotes are read as one row")
    return is_quoted


def _is_whole_row(line: str, header: _Header) -> bool:
    cells = line.split("\t")
    return 1 < len(cells) == len(header.columns) and bool(cells[0].strip())


def _find_header(path: Path, first_lines: list[str], known_columns: Collection[str]) -> _Header:
    expected_delimiter = "\t" if ".tsv" in path.name.lower() else ","
    delimiters = dict.fromkeys((expected_delimiter, *_DELIMITERS))

    def known_in(candidate: _Header) -> list[str]:
        return [column for column in _normalise(candidate.columns) if column in known_columns]

    def splits_of(index: int) -> list[_Header]:
        return [
            _Header(index + 1, delimiter, next(_records(first_lines[index:], delimiter)))
            for delimiter in delimiters
        ]

    starts = list(_starts_of_records(first_lines))
    best_splits = (max(splits_of(n), key=lambda split: len(set(known_in(split)))) for n in starts)
    candidates = (
        candidate
        for candidate in best_splits
        if known_in(candidate)
        and (candidate.line_number == starts[0] + 1 or _follows_a_title(candidate, first_lines))
    )
    if header := next(candidates, None):
        if sum(map(bool, header.columns)) == 1:
            # A title such as "Question" may stand above the header, with only blank lines between.
            below = next(candidates, header)
            between = "".join(first_lines[header.line_number : below.line_number - 1])
            if len(known_in(below)) > 1 and not between.strip(f"{below.delimiter} \n"):
                header = below
        known = known_in(header)
        if repeated := [column for column in known if known.count(column) > 1]:
            location = f"{path}:{header.line_number}"
            raise MercuryError(f"{location}: two columns are named '{repeated[0]}'")
        return header

    widest = max(splits_of(starts[0]), key=lambda candidate: len(candidate.columns))
    if len(known_columns) <= _MAX_COLUMNS_LISTED:
        advice = ", ".join(known_columns)
    else:
        advice = "the usual, or name them in data.columns or prompt_column"
    raise MercuryError(
        f"{path}:{widest.line_number}: no column is a known one; found {widest.columns!r:.200}."
        f" Rename them to {advice}"
    )


def _starts_of_records(lines: list[str]) -> Iterator[int]:
    """Yield the index of each line that is not blank and not inside a pair of quotes."""
    record = ""
    for index, line in enumerate(lines):
        if line.strip() and not record:
            yield index
        record += line
        if not _OPEN_CELL.search(_CLOSED_CELL.sub("", record)):
            record = ""


def _follows_a_title(header: _Header, lines: list[str]) -> bool:
    """Return whether the lines above `header` are a title or notes, and not rows of the table."""
    above, width = lines[: header.line_number - 1], len(header.columns)
    below = list(_records(lines[header.line_number :], header.delimiter))
    rows = [cells for cells in below if not _all_blank(cells)]
    if width > 1 and 2 * sum(len(cells) > 1 for cells in rows) <= len(rows):
        return False  # The rest of the file does not use this delimiter.
    last_above = next(_records(above[-1:], header.delimiter))
    if _all_blank(last_above) or all(line.startswith(("#", "sep=")) for line in above):
        return True
    # A table with unknown headings has rows of full width, and those headings above them.
    full_rows = [x for x in _records(above, header.delimiter) if sum(map(bool, x)) >= width]
    return not full_rows or (len(full_rows) == 1 and len(" ".join(full_rows[0]).split()) > width)


def _records(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in cells]


def _normalise(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _all_blank(texts: list[str]) -> bool:
    return not any(text.strip() for text in texts)
