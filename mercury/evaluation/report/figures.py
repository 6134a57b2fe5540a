"""What the plots share: their style, and how they stay legible with many runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

# A label may hold a user's text, in which a dollar sign must not start a formula. Journals ask for
# fonts of type 42.
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
}
MAX_NAMED_SERIES = 10  # There are no more colours that can be told apart.
_MARKERS = "osD^vP<X>p"
_MAX_LABEL_LENGTH = 60
# A point's label takes the first of these places that is free. They are offsets in points.
_LABEL_PLACES = [(5, 4), (5, -10), (-5, 4), (-5, -10), (5, 13), (5, -19)]
_SAME_SPOT = 6  # Points that are closer than so many pixels share a label.
_LABEL_GAP = 6  # in pixels, from side to side, so that "8" and "2" are not read as "82"


class PointLabel(NamedTuple):
    """The text beside a point of a series."""

    x: float
    y: float
    text: str
    colour: str


def new_figure(title: str) -> tuple[Figure, Any]:
    figure = Figure((7.4, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=10, wrap=True)
    return figure, axes


def series_styles(scores: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    """Return the style of each series, by its label. Only those that score highest are named.

    The others are drawn thin and grey, behind them, and share one entry in the legend.
    """
    named = set(sorted(scores, key=lambda label: -scores[label])[:MAX_NAMED_SERIES])
    styles: dict[str, dict[str, Any]] = {}
    for index, label in enumerate(x for x in scores if x in named):
        shown = label if len(label) <= _MAX_LABEL_LENGTH else f"…{label[-_MAX_LABEL_LENGTH:]}"
        # Matplotlib hides a label that begins with an underscore.
        styles[label] = {"color": f"C{index}", "marker": _MARKERS[index], "label": f" {shown}"}
    others = [label for label in scores if label not in named]
    for index, label in enumerate(others):
        text = None if index else f" {len(others)} others"
        styles[label] = {"color": "0.75", "marker": ".", "zorder": 1, "lw": 0.5, "label": text}
    return styles


def is_named(style: Mapping[str, Any]) -> bool:
    return "zorder" not in style


def add_legend(axes: Any) -> None:
    """Put the legend of `axes` beside the figure, unless its only series has no name."""
    handles, labels = axes.get_legend_handles_labels()
    if any(label.strip() for label in labels):
        axes.figure.legend(handles, labels, fontsize=8, frameon=False, loc="outside right upper")


def use_log_x(axes: Any, in_units_of_thousand: bool = False) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 4, 5, 7)
    axes.xaxis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    formatter = EngFormatter(sep="") if in_units_of_thousand else StrMethodFormatter("{x:,g}")
    axes.xaxis.set_major_formatter(formatter)


def label_points(axes: Any, labels: Sequence[PointLabel]) -> None:
    """Write each label where it covers no other, and leave it out if there is no such place.

    Neighbours in one series that lie on the same spot get one label, such as "4, 8, 16".
    """
    axes.figure.draw_without_rendering()
    merged: list[PointLabel] = []
    for label in labels:
        if merged and merged[-1].colour == label.colour:
            here, there = axes.transData.transform([label[:2], merged[-1][:2]])
            if abs(here - there).max() < _SAME_SPOT:
                merged[-1] = merged[-1]._replace(text=f"{merged[-1].text}, {label.text}")
                continue
        merged.append(label)
    taken: list[Any] = []
    for label in merged:
        for offset in _LABEL_PLACES:
            text = axes.annotate(
                label.text,
                (label.x, label.y),
                offset,
                textcoords="offset points",
                ha="left" if offset[0] > 0 else "right",
                color=label.colour,
                size=7,
                in_layout=False,
            )
            box = text.get_window_extent()
            if box.x1 <= axes.bbox.x1 and not any(map(box.overlaps, taken)):
                taken.append(box.padded(_LABEL_GAP, 0))
                break
            text.remove()
