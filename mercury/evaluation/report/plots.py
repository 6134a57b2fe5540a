"""A report's plots. Each kind is drawn only if the runs have the metrics that it needs."""

import functools
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mercury.evaluation.report import figures
from mercury.evaluation.report.curves import plot_curves
from mercury.evaluation.report.runs import differing_settings, label_of, labels_of
from mercury.evaluation.report.selection import Row, Selection, score_of
from mercury.evaluation.report.tables import accuracy_estimate, pooled_estimate
from mercury.evaluation.report.training_runs import TrainingRun
from mercury.evaluation.scores import Estimate

_STEPS = "refinement_steps"
# The metrics against which accuracy is plotted, and the names of their axes.
_COSTS = {
    "tokens_per_second": "tokens per second",
    "tokens_per_forward": "tokens per pass",
    "flops_per_token": "FLOPs per token",
}
# A heat map's colours span at least this much accuracy, so that noise does not look like a trend.
_MIN_COLOUR_RANGE = 0.1
_CELL_INCHES = 0.5, 0.22  # A heat map grows, so that its cells have room for their text.

Plot = Callable[[Selection], Iterator[Figure]]


def save_plots(selections: Sequence[Selection], folder: Path) -> list[Path]:
    """Save each table's plots as `TASK-PLOT.png` and as PDF, and return the files."""
    paths: list[Path] = []
    with matplotlib.rc_context(figures.STYLE):
        for selection in selections:
            first = selection.rows[0][0]
            task = re.sub(r"\W", "_", first.results["task"])  # Make it safe as a file name.
            for plot_name, plot in (_CURVES if isinstance(first, TrainingRun) else _PLOTS).items():
                stem = f"{task}-{plot_name}"
                for figure in plot(selection):
                    num_earlier = sum(path.match(f"{stem}*.png") for path in paths)
                    name = f"{stem}-{num_earlier + 1}" if num_earlier else stem
                    for suffix in ("png", "pdf"):
                        paths.append(folder / f"{name}.{suffix}")
                        figure.savefig(paths[-1], dpi=150)
    return paths


def _plot_accuracy_by_cost(cost: str, selection: Selection) -> Iterator[Figure]:
    """Yield accuracy against `cost`. Against time, each set of runs timed alike has a plot."""
    remaining = [
        row
        for row in selection.rows
        if all(run.results.get(cost) and accuracy_estimate(run.results) for run in row)
    ]
    is_timed = cost == "tokens_per_second"
    while remaining:
        first = remaining[0][0]
        alike = [
            row
            for row in remaining
            if row[0] is first or not (is_timed and row[0].timing_mismatch(first))
        ]
        remaining = [row for row in remaining if row not in alike]

        settings = first.settings
        timing = f": {settings['machine']}, batch {settings['batch_size']}" if is_timed else ""
        figure, axes = figures.new_figure(settings["task"] + timing)
        series = _split_into_series(alike, selection.names, along=[_STEPS])
        styles = figures.series_styles({x: max(map(score_of, rows)) for x, rows in series.items()})
        labels = []
        for name, rows in series.items():
            style = styles[name]
            costs = [_mean(row, cost) for row in rows]
            accuracies, lows, highs = np.array([_accuracy_of(row) for row in rows]).T
            axes.plot(costs, accuracies, ms=5, fillstyle="none", **{"lw": 0.8, **style})
            if not figures.is_named(style):
                continue
            axes.vlines(costs, lows, highs, style["color"], lw=0.6, alpha=0.6)
            for row, x, y in zip(rows, costs, accuracies, strict=True):
                if steps := row[0].settings.get(_STEPS):
                    labels.append(figures.PointLabel(x, y, str(steps), style["color"]))
        remark = "; the numbers are refinement steps" if labels else ""
        axes.set(xlabel=_COSTS[cost] + remark, ylabel="accuracy, with 95% interval")
        axes.margins(0.08)
        figures.use_log_x(axes, in_units_of_thousand=cost == "flops_per_token")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        figures.add_legend(axes)
        figures.label_points(axes, labels)
        yield figure


def _accuracy_of(row: Row) -> Estimate:
    return pooled_estimate([accuracy_estimate(run.results) for run in row], is_share=True)


def _mean(row: Row, metric: str) -> float:
    return statistics.fmean(run.results[metric] for run in row)


def _plot_steps_by_temperature(selection: Selection) -> Iterator[Figure]:
    """Yield a heat map of accuracy for each sweep over both the steps and the temperature."""
    scored = [
        row
        for row in selection.rows
        if _STEPS in row[0].settings and row[0].results.get("accuracy") is not None
    ]
    series = _split_into_series(scored, selection.names, along=[_STEPS, "temperature"])
    for label, rows in series.items():
        cells = {
            (row[0].settings[_STEPS], row[0].settings["temperature"]): _mean(row, "accuracy")
            for row in rows
        }
        if all(len(set(values)) > 1 for values in zip(*cells, strict=True)):
            title = f"{rows[0][0].results['task']} {label}"
            yield _heat_map(title, cells, x_label="refinement steps", y_label="temperature")


def _plot_needle_grid(selection: Selection) -> Iterator[Figure]:
    """Yield a heat map of accuracy by length and depth for each row of `task=needle`."""
    for row in selection.rows:
        cells = {}
        for key, accuracy in _mean_by(row, "length,depth", "accuracy").items():
            length, depth = key.split(",")
            cells[float(length), float(depth)] = accuracy
        if cells:
            title = f"needle {label_of(row[0], selection.names)}"
            yield _heat_map(title, cells, x_label="length in tokens", y_label="depth")


def _plot_quality_by_position(selection: Selection) -> Iterator[Figure]:
    """Yield one plot of how the metrics of `task=generation` change along a reply."""
    rows = dict(zip(labels_of(selection.rows, selection.names), selection.rows, strict=True))
    if not any(row[0].results.get("by", {}).get("position") for row in selection.rows):
        return
    styles = figures.series_styles({label: score_of(row) for label, row in rows.items()})
    figure = Figure((10, 3.4), layout="constrained")
    for panel, name in enumerate(("judge_perplexity", "entropy", "repetition"), 1):
        axes = figure.add_subplot(1, 3, panel, xlabel="position", title=name.replace("_", " "))
        for label, row in rows.items():
            curve = _mean_by(row, "position", name)
            axes.plot(list(map(int, curve)), list(curve.values()), ms=3, **styles[label])
        axes.grid(alpha=0.25)
    figures.add_legend(axes)
    yield figure


def _mean_by(row: Row, group: str, metric: str) -> dict[str, float]:
    """Return the runs' mean of `metric` at each value of one of the task's groups."""
    values: dict[str, list[float]] = {}
    for run in row:
        for key, metrics in (run.results.get("by", {}).get(group) or {}).items():
            if metrics.get(metric) is not None:
                values.setdefault(key, []).append(metrics[metric])
    return {key: statistics.fmean(of_runs) for key, of_runs in values.items()}


# Each plot by the name that its files have.
_PLOTS: dict[str, Plot] = {
    "speed": functools.partial(_plot_accuracy_by_cost, "tokens_per_second"),
    "passes": functools.partial(_plot_accuracy_by_cost, "tokens_per_forward"),
    "flops": functools.partial(_plot_accuracy_by_cost, "flops_per_token"),
    "steps_by_temperature": _plot_steps_by_temperature,
    "needle": _plot_needle_grid,
    "position": _plot_quality_by_position,
}
_CURVES: dict[str, Plot] = {
    cost: functools.partial(plot_curves, cost) for cost in ("steps", "tokens", "flops")
}


def _heat_map(
    title: str, cells: Mapping[tuple[float, float], float], x_label: str, y_label: str
) -> Figure:
    """Return a heat map of the accuracies in `cells`, whose keys are (x, y)."""
    xs = sorted({x for x, _ in cells})
    ys = sorted({y for _, y in cells})
    grid = np.array([[cells.get((x, y), np.nan) for x in xs] for y in ys])
    low = max(min(np.nanmin(grid), np.nanmax(grid) - _MIN_COLOUR_RANGE), 0)
    high = max(np.nanmax(grid), low + _MIN_COLOUR_RANGE)

    figure, axes = figures.new_figure(title)
    needed = np.multiply(_CELL_INCHES, (len(xs), len(ys))) + 2
    figure.set_size_inches(*np.maximum(figure.get_size_inches(), needed))
    image = axes.imshow(grid, "viridis", aspect="auto", vmin=low, vmax=high)
    for (row, column), accuracy in np.ndenumerate(grid):
        text = "" if np.isnan(accuracy) else f"{accuracy:.1%}"
        colour = "black" if accuracy > (low + high) / 2 else "white"
        axes.text(column, row, text, c=colour, ha="center", va="center")
    axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
    axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
    axes.set(xlabel=x_label, ylabel=y_label)
    figure.colorbar(image, format=PercentFormatter(1), label="accuracy")
    return figure


def _split_into_series(
    rows: Sequence[Row], names: Sequence[str], along: Collection[str]
) -> dict[str, list[Row]]:
    """Group the rows that differ only in the settings `along`, by a label for each group."""
    differing = differing_settings([row[0] for row in rows])
    others = [name for name in names if name in differing and name not in along]
    series: dict[str, list[Row]] = {}
    for row in rows:
        series.setdefault(label_of(row[0], others), []).append(row)
    return series
