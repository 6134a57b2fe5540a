"""Tables as Markdown, CSV and LaTeX. Whatever a text holds, it is shown and never interpreted."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from mercury.evaluation.report.tables import Column, Estimate, Table

# Control characters, and those that turn the direction of writing.
_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {
    sign: f"\\text{name}{{}}"
    for sign, name in zip(
        "\\~^<>|", "backslash asciitilde asciicircum less greater bar".split(), strict=True
    )
}


def markdown(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _visible(text))

    parts = []
    for table in tables:
        if rows := _grid(table, escaped, str):
            widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
            rows.insert(1, ["-" * max(width, 1) for width in widths])
            parts.append("\n".join(f"| {' | '.join(map(str.ljust, r, widths))} |" for r in rows))
        parts += [escaped(" ".join(table.notes))] if table.notes else []
    return "\n\n".join(parts)


def latex(tables: Sequence[Table]) -> str:
    """For the booktabs package."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in _visible(text))

    parts = []
    for table in tables:
        lines = [f"% {_visible(note)}" for note in table.notes]
        if rows := [" & ".join(row) + r" \\" for row in _grid(table, escaped, escaped)]:
            align = "".join("r" if column.style else "l" for column in table.columns)
            lines += [rf"\begin{{tabular}}{{{align}}}", r"\toprule", rows[0], r"\midrule"]
            lines += [*rows[1:], r"\bottomrule", r"\end{tabular}"]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def as_csv(tables: Sequence[Table]) -> str:
    """One table with every column, unrounded. A spreadsheet takes no text in it for a formula."""

    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * bool(re.match(r"\s*[=+\-@]", cell)) + _visible(cell)

    header, rows = records(tables)
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(inert, row) for row in [header, *rows])
    return file.getvalue().removesuffix("\n")


def records(tables: Sequence[Table]) -> tuple[list[str], list[list[Any]]]:
    rows: list[dict[str, Any]] = []
    for table in tables:
        for cells in zip(*(column.cells for column in table.columns), strict=True):
            rows.append({})
            for (heading, *_), cell in zip(table.columns, cells, strict=True):
                names = heading, f"{heading} low", f"{heading} high"
                rows[-1] |= zip(names, cell if isinstance(cell, Estimate) else [cell], strict=False)
    header = list(dict.fromkeys(name for row in rows for name in row))
    return header, [[row.get(name) for name in header] for row in rows]


def _grid(
    table: Table, text: Callable[[str], str], number: Callable[[str], str]
) -> list[list[str]]:
    def shown(column: Column, cell: Any) -> str:
        if cell is None:
            return "-"
        if column.style is None or isinstance(cell, str):
            return text(str(cell))
        if not isinstance(cell, Estimate):
            return number(column.style.format(cell))
        value, low, high = map(column.style.format, cell)
        return number(f"{value} [{low.rstrip('%')}, {high.rstrip('%')}]")

    columns = [[text(one.heading), *(shown(one, x) for x in one.cells)] for one in table.columns]
    return list(map(list, zip(*columns, strict=True)))


def _visible(text: str) -> str:
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


FORMATS = {"markdown": (markdown, "md"), "csv": (as_csv, "csv"), "latex": (latex, "tex")}
