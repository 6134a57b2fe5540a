"""Render tables as Markdown, CSV or LaTeX.

A cell may hold a model's reply, which can contain anything. So text is escaped in every format: it
is shown as it is, and never becomes markup, a link or a spreadsheet's formula.
"""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from mercury.evaluation.report.tables import Column, Table
from mercury.evaluation.scores import Estimate

_MAX_PADDED_WIDTH = 60  # A longer cell does not widen its Markdown column further.

_INVISIBLE = re.compile(
    "["
    "\x00-\x1f\x7f-\x9f"  # Control characters.
    "\u2028-\u202e\u2066-\u2069"  # Line separators, and changes of the direction of writing.
    "\ud800-\udfff"  # Lone surrogates, which cannot be encoded.
    "]"
)
_MARKDOWN_SPECIAL = re.compile(
    r"[\\`*\[\]<>|&$~]"  # Characters that are markup anywhere.
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore, unless it is between letters or digits.
    r"|:(?=//)|(?<=www)\."  # What makes an address into a link.
)
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@]")  # How a formula starts.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, these would be read as arguments of the `\\` before them.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def markdown(tables: Sequence[Table]) -> str:
    """Return the tables as Markdown, padded so that they also read well as plain text."""
    paragraphs = []
    for table in tables:
        rows = _text_rows(table, escape_text=_escape_markdown, escape_number=str)
        if rows:
            columns = zip(*rows, strict=True)
            widths = [min(max(map(cell_len, column)), _MAX_PADDED_WIDTH) for column in columns]
            rows.insert(1, ["-" * max(width, 1) for width in widths])
            lines = [f"| {' | '.join(map(_padded, row, widths))} |" for row in rows]
            paragraphs.append("\n".join(lines))
        if table.notes:
            paragraphs.append(_escape_markdown(" ".join(table.notes)))
    return "\n\n".join(paragraphs)


def _padded(text: str, width: int) -> str:
    """Pad to `width` columns of a terminal, in which a Chinese character takes two."""
    return text + " " * (width - cell_len(text))


def latex(tables: Sequence[Table]) -> str:
    """Return the tables as LaTeX for the booktabs package, with their notes as comments."""
    paragraphs = []
    for table in tables:
        lines = [f"% {_escape_invisible(note)}" for note in table.notes]
        rows = _text_rows(table, escape_text=_escape_latex, escape_number=_escape_latex)
        if rows:
            header, *body = [" & ".join(row) + r" \\" for row in rows]
            alignment = "".join("r" if column.number_format else "l" for column in table.columns)
            lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
            lines += [*body, r"\bottomrule", r"\end{tabular}"]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def as_csv(tables: Sequence[Table]) -> str:
    """Return the tables as one CSV table with all of their columns. Numbers are not rounded."""
    header, rows = merge_tables(tables)
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    for row in [header, *rows]:
        writer.writerow(_escape_csv(cell) if isinstance(cell, str) else cell for cell in row)
    return file.getvalue().removesuffix("\n")


def merge_tables(tables: Sequence[Table]) -> tuple[list[str], list[list[Any]]]:
    """Return a header and rows of plain values for all the tables, one below another.

    An `Estimate` becomes three columns: `NAME`, `NAME low` and `NAME high`.
    """
    records = []
    for table in tables:
        for cells in zip(*(column.cells for column in table.columns), strict=True):
            record = {}
            for column, cell in zip(table.columns, cells, strict=True):
                if isinstance(cell, Estimate):
                    record[column.heading] = cell.value
                    record[f"{column.heading} low"] = cell.low
                    record[f"{column.heading} high"] = cell.high
                else:
                    record[column.heading] = cell
            records.append(record)
    header = list(dict.fromkeys(name for record in records for name in record))
    return header, [[record.get(name) for name in header] for record in records]


def _text_rows(
    table: Table, escape_text: Callable[[str], str], escape_number: Callable[[str], str]
) -> list[list[str]]:
    """Return the header and then each row, with every cell formatted and escaped."""

    def render(column: Column, cell: Any) -> str:
        if cell is None:
            return "-"
        if column.number_format is None or isinstance(cell, str):
            return escape_text(str(cell))
        if not isinstance(cell, Estimate):
            return escape_number(column.number_format.format(cell))
        value, low, high = map(column.number_format.format, cell)
        return escape_number(f"{value} [{low.rstrip('%x')}, {high.rstrip('%x')}]")

    columns = [
        [escape_text(column.heading), *(render(column, cell) for cell in column.cells)]
        for column in table.columns
    ]
    return [list(row) for row in zip(*columns, strict=True)]


def _escape_invisible(text: str) -> str:
    r"""Write invisible characters as Python does, such as `\n` for a line break."""
    return _INVISIBLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(lambda match: f"\\{match[0]}", _escape_invisible(text))


def _escape_latex(text: str) -> str:
    return _escape_invisible(text).translate(_LATEX_ESCAPES)


def _escape_csv(text: str) -> str:
    # A leading apostrophe makes a spreadsheet take the cell for text.
    prefix = "'" if _SPREADSHEET_FORMULA.match(text) else ""
    return prefix + _escape_invisible(text)


class Format(NamedTuple):
    """A way to render tables, and the suffix of a file that holds the result."""

    render: Callable[[Sequence[Table]], str]
    suffix: str


FORMATS = {
    "markdown": Format(markdown, "md"),
    "csv": Format(as_csv, "csv"),
    "latex": Format(latex, "tex"),
}
