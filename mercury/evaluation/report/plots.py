"""A report's plots. Each kind is drawn only if the runs have the metrics that it needs."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from mercury.evaluation.report.runs import Run, differing_settings
from mercury.evaluation.report.tables import Metrics, accuracy_estimate

# A label may hold a user's text, in which a dollar sign must not start a formula.
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_TEXT_IN_MARKER = {
    "c": "white",
    "size": 7,
    "weight": "bold",
    "ha": "center",
    "va": "center_baseline",
}
_STEPS = "refinement_steps"
# A heat map's colours span at least this much accuracy, so that noise does not look like a trend.
_MIN_COLOUR_RANGE = 0.1


def save_plots(groups: Sequence[Sequence[Run]], folder: Path) -> list[Path]:
    """Save the plots of each group of comparable runs as `TASK-PLOT.png`, and return the files."""
    paths: list[Path] = []
    with matplotlib.rc_context(_STYLE):
        for runs in groups:
            task = re.sub(r"\W", "_", runs[0].results["task"])  # Make it safe as a file name.
            for plot_name, plot in _PLOTS.items():
                stem = f"{task}-{plot_name}"
                for figure in plot(runs):
                    num_earlier = sum(path.name.startswith(stem) for path in paths)
                    name = f"{stem}-{num_earlier + 1}.png" if num_earlier else f"{stem}.png"
                    figure.savefig(folder / name, dpi=150)
                    paths.append(folder / name)
    return paths


def _plot_accuracy_by_speed(runs: Sequence[Run]) -> Iterator[Figure]:
    """Yield a plot of accuracy against throughput for each set of runs that were timed alike."""
    remaining = [
        run
        for run in runs
        if run.results.get("tokens_per_second") and accuracy_estimate(run.results)
    ]
    while remaining:
        first = remaining[0]
        alike = [run for run in remaining if run is first or not run.timing_mismatch(first)]
        remaining = [run for run in remaining if run not in alike]

        settings = first.settings
        title = f"{settings['task']}: {settings['machine']}, batch {settings['batch_size']}"
        figure, axes = _new_figure(title)
        for label, series in _split_into_series(alike, along=[_STEPS]).items():
            _draw_speed_series(axes, series, label)
        axes.set(
            xlabel="tokens per second; a circle holds its refinement steps",
            ylabel="accuracy, with 95% interval",
            xscale="log",
        )
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.margins(0.06)
        _add_grid_and_legend(axes)
        yield figure


def _draw_speed_series(axes: Any, series: Sequence[Run], label: str) -> None:
    """Draw each run as a circle that holds its refinement steps, or as a square if it has none."""
    speeds = [run.results["tokens_per_second"] for run in series]
    accuracies, lows, highs = np.array([accuracy_estimate(run.results) for run in series]).T
    error_bars = np.maximum([accuracies - lows, highs - accuracies], 0)
    has_steps = _STEPS in series[0].settings
    marker = "o" if has_steps else "s"
    points, *_ = axes.errorbar(speeds, accuracies, error_bars, fmt=marker, lw=0.6, label=label)
    if has_steps:
        circle = {"boxstyle": "circle,pad=0.25", "fc": points.get_color(), "ec": "white"}
        for run, speed, accuracy in zip(series, speeds, accuracies, strict=True):
            axes.text(speed, accuracy, run.settings[_STEPS], bbox=circle, **_TEXT_IN_MARKER)


def _plot_steps_by_temperature(runs: Sequence[Run]) -> Iterator[Figure]:
    """Yield a heat map of accuracy for each sweep over both the steps and the temperature."""
    swept = [_STEPS, "temperature"]
    scored = [run for run in runs if _STEPS in run.settings and accuracy_estimate(run.results)]
    for label, series in _split_into_series(scored, along=swept).items():
        if set(swept) <= set(differing_settings(series)):
            cells = {
                (run.settings[_STEPS], run.settings["temperature"]): run.results for run in series
            }
            title = f"{runs[0].results['task']} {label}"
            yield _heat_map(title, cells, x_label="refinement steps", y_label="temperature")


def _plot_needle_grid(runs: Sequence[Run]) -> Iterator[Figure]:
    """Yield a heat map of accuracy by length and depth for each run of `task=needle`."""
    for run in runs:
        cells = {}
        for key, metrics in run.results.get("by", {}).get("length,depth", {}).items():
            length, depth = key.split(",")
            cells[float(length), float(depth)] = metrics
        if cells:
            title = f"needle {_label(run, differing_settings(runs))}"
            yield _heat_map(title, cells, x_label="length in tokens", y_label="depth")


def _plot_quality_by_position(runs: Sequence[Run]) -> Iterator[Figure]:
    """Yield one plot of how the metrics of `task=generation` change along a reply."""
    curves = {run: run.results.get("by", {}).get("position") or {} for run in runs}
    if not any(curves.values()):
        return
    figure = Figure((10, 3.4), layout="constrained")
    for panel, name in enumerate(("judge_perplexity", "entropy", "repetition"), 1):
        axes = figure.add_subplot(1, 3, panel, xlabel="position", title=name.replace("_", " "))
        for run, curve in curves.items():
            positions = [int(position) for position in curve]
            values = [metrics[name] for metrics in curve.values()]
            axes.plot(positions, values, marker=".", label=_label(run, differing_settings(runs)))
        axes.grid(alpha=0.25)
    _add_grid_and_legend(axes)
    yield figure


# Each plot by the name that its files have.
_PLOTS: dict[str, Callable[[Sequence[Run]], Iterator[Figure]]] = {
    "speed": _plot_accuracy_by_speed,
    "steps_by_temperature": _plot_steps_by_temperature,
    "needle": _plot_needle_grid,
    "position": _plot_quality_by_position,
}


def _heat_map(
    title: str, cells: Mapping[tuple[float, float], Metrics], x_label: str, y_label: str
) -> Figure:
    """Return a heat map of the accuracy in `cells`, whose keys are (x, y)."""
    xs = sorted({x for x, _ in cells})
    ys = sorted({y for _, y in cells})
    grid = np.array([[cells.get((x, y), {}).get("accuracy", np.nan) for x in xs] for y in ys])
    low = max(min(np.nanmin(grid), np.nanmax(grid) - _MIN_COLOUR_RANGE), 0)
    high = max(np.nanmax(grid), low + _MIN_COLOUR_RANGE)

    figure, axes = _new_figure(title)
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


def _new_figure(title: str) -> tuple[Figure, Any]:
    figure = Figure((6.8, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=10, wrap=True)
    return figure, axes


def _add_grid_and_legend(axes: Any) -> None:
    axes.grid(alpha=0.25)
    _, labels = axes.get_legend_handles_labels()
    if labels:
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _split_into_series(runs: Sequence[Run], along: Collection[str]) -> dict[str, list[Run]]:
    """Group the runs that differ only in the settings `along`, by a label for each group."""
    names = [name for name in differing_settings(runs) if name not in along]
    series: dict[str, list[Run]] = {}
    for run in runs:
        series.setdefault(_label(run, names), []).append(run)
    return series


def _label(run: Run, names: Sequence[str]) -> str:
    """Return the run's values of the settings `names`, such as "entropy, temperature 0.7"."""
    parts = []
    for name in names:
        value = run.settings.get(name)
        if value is not None:
            parts.append(str(value) if name in ("sampler", "label") else f"{name} {value}")
    return ", ".join(parts)
