"""A report's plots. Each is drawn where the runs have what it needs."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from mercury.evaluation.report.runs import Run, varied
from mercury.evaluation.report.tables import accuracy_of

_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STEPS = "refinement_steps"
_ON_MARKER = {"c": "white", "size": 7, "weight": "bold", "ha": "center", "va": "center_baseline"}


def draw(groups: Sequence[Sequence[Run]], folder: Path) -> list[Path]:
    paths: list[Path] = []
    with matplotlib.rc_context(_STYLE):
        for runs in groups:
            task = re.sub(r"\W", "_", runs[0].results["task"])
            for plot in (speed, steps_by_temperature, needle, position):
                for figure in plot(runs):
                    stem = f"{task}-{plot.__name__}"
                    taken = sum(path.name.startswith(stem) for path in paths)
                    paths.append(folder / f"{stem}{f'-{taken + 1}' if taken else ''}.png")
                    figure.savefig(paths[-1], dpi=150)
    return paths


def speed(runs: Sequence[Run]) -> Iterator[Figure]:
    """Speeds share a plot only if they were timed alike."""
    timed = [r for r in runs if r.results.get("tokens_per_second") and accuracy_of(r.results)]
    while timed:
        alike = [timed[0], *(run for run in timed[1:] if not run.timed_unlike(timed[0]))]
        timed, own = [run for run in timed if run not in alike], alike[0].settings
        figure, axes = _canvas(f"{own['task']}: {own['machine']}, batch {own['batch_size']}")
        for label, series in _series(alike, [_STEPS]).items():
            x = [run.results["tokens_per_second"] for run in series]
            y, low, high = np.array([accuracy_of(run.results) for run in series]).T
            stepped, bars = _STEPS in series[0].settings, np.maximum([y - low, high - y], 0)
            (dots, *_) = axes.errorbar(x, y, bars, fmt="o" if stepped else "s", lw=0.6, label=label)
            circle = {"boxstyle": "circle,pad=0.25", "fc": dots.get_color(), "ec": "white"}
            for run, *point in zip(series, x, y, strict=True) if stepped else ():
                axes.text(*point, run.settings[_STEPS], bbox=circle, **_ON_MARKER)
        axes.set(
            xlabel="tokens per second; a circle holds its refinement steps",
            ylabel="accuracy, with 95% interval",
            xscale="log",
        )
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.margins(0.06)
        _finish(axes)
        yield figure


def steps_by_temperature(runs: Sequence[Run]) -> Iterator[Figure]:
    scored = [run for run in runs if _STEPS in run.settings and accuracy_of(run.results)]
    for label, series in _series(scored, [_STEPS, "temperature"]).items():
        cells = {(r.settings[_STEPS], r.settings["temperature"]): r.results for r in series}
        if {_STEPS, "temperature"} <= set(varied(series)):
            yield _heat_map(
                f"{runs[0].results['task']} {label}", cells, "refinement steps", "temperature"
            )


def needle(runs: Sequence[Run]) -> Iterator[Figure]:
    for run in runs:
        if grid := run.results.get("by", {}).get("length,depth"):
            cells: Any = {tuple(map(float, key.split(","))): own for key, own in grid.items()}
            yield _heat_map(
                f"needle {_label(run, varied(runs))}", cells, "length in tokens", "depth"
            )


def position(runs: Sequence[Run]) -> Iterator[Figure]:
    curves = {run: run.results.get("by", {}).get("position") for run in runs}
    if not any(curves.values()):
        return
    figure = Figure((10, 3.4), layout="constrained")
    for index, name in enumerate(("judge_perplexity", "entropy", "repetition"), 1):
        axes = figure.add_subplot(1, 3, index, xlabel="position", title=name.replace("_", " "))
        for run, curve in curves.items():
            x, y = list(map(int, curve or {})), [own[name] for own in (curve or {}).values()]
            axes.plot(x, y, marker=".", label=_label(run, varied(runs)))
        axes.grid(alpha=0.25)
    _finish(axes)
    yield figure


def _heat_map(title: str, cells: dict[Any, Any], across: str, down: str) -> Figure:
    xs, ys = (sorted(set(values)) for values in zip(*cells, strict=True))
    shares = np.array([[cells.get((x, y), {}).get("accuracy", np.nan) for x in xs] for y in ys])
    figure, axes = _canvas(title)
    low, high = np.nanmin(shares), np.nanmax(shares)
    low = max(min(low, high - 0.1), 0)  # or noise would look like a trend
    high = max(high, low + 0.1)
    image = axes.imshow(shares, "viridis", aspect="auto", vmin=low, vmax=high)
    for (row, column), share in np.ndenumerate(shares):
        colour = "black" if share > (low + high) / 2 else "white"
        axes.text(
            column,
            row,
            "" if np.isnan(share) else f"{share:.1%}",
            c=colour,
            ha="center",
            va="center",
        )
    axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
    axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
    axes.set(xlabel=across, ylabel=down)
    figure.colorbar(image, format=PercentFormatter(1), label="accuracy")
    return figure


def _canvas(title: str) -> tuple[Figure, Any]:
    figure = Figure((6.8, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=10, wrap=True)
    return figure, axes


def _finish(axes: Any) -> None:
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[1]:
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _series(runs: Sequence[Run], along: Collection[str]) -> dict[str, list[Run]]:
    """The runs that differ only in the settings `along`."""
    names, series = [name for name in varied(runs) if name not in along], dict[str, list[Run]]()
    for run in runs:
        series.setdefault(_label(run, names), []).append(run)
    return series


def _label(run: Run, names: Sequence[str]) -> str:
    own = {name: run.settings[name] for name in names if run.settings.get(name) is not None}
    words = (f"{x}" if name in ("sampler", "label") else f"{name} {x}" for name, x in own.items())
    return ", ".join(words)
