"""Learning curves of training runs, against steps, tokens or FLOPs."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from mercury.evaluation.report.figures import add_legend, is_named, series_styles
from mercury.evaluation.report.runs import labels_of
from mercury.evaluation.report.selection import Row, Selection, score_of
from mercury.evaluation.report.training_runs import TrainingRun

# There is a panel for each of these metrics that some run has.
_PANELS = {
    "bound": "held-out bound (nats/token)",
    "causal": "held-out causal (nats/token)",
    "accuracy": "accuracy",
    "accepted": "drafted tokens accepted",
    "train/reward": "reward of the rollouts",
    "train/loss": "training loss",
}
_PANELS_IN_A_ROW = 2
_MAX_MARKED_POINTS = 25


def plot_curves(cost: str, selection: Selection) -> Iterator[Figure]:
    """Yield a figure against `cost`, which is "steps", "tokens" or "flops", if that was logged.

    A line is the mean of a row's runs, and its band reaches from the least to the greatest.
    """
    rows = dict(zip(labels_of(selection.rows, selection.names), selection.rows, strict=True))
    lines = {
        metric: {label: line for label, row in rows.items() if (line := _line(row, metric, cost))}
        for metric in _PANELS
    }
    if lines["train/reward"]:  # The loss of a policy gradient says nothing of progress.
        del lines["train/loss"]
    metrics = [metric for metric in lines if lines[metric]]
    if not metrics:
        return
    num_rows, num_columns = math.ceil(len(metrics) / _PANELS_IN_A_ROW), _PANELS_IN_A_ROW
    num_columns = min(num_columns, len(metrics))
    figure = Figure((3.8 * num_columns + 2, 3 * num_rows), layout="constrained")
    styles = series_styles({label: score_of(row) for label, row in rows.items()})
    for panel, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(num_rows, num_columns, panel, ylabel=_PANELS[metric])
        for label, (x, values) in lines[metric].items():
            style: dict[str, Any] = dict(styles[label], label=None)
            if len(x) > _MAX_MARKED_POINTS:
                style["marker"] = None
            axes.plot(x, values.mean(0), ms=3, **style)
            if len(values) > 1 and is_named(style):
                axes.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.2)
        axes.set_xlabel("FLOPs" if cost == "flops" else cost)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    for style in styles.values():  # No one panel need have every series.
        axes.plot([], [], ms=3, **style)
    add_legend(axes)
    yield figure


def _line(row: Row, metric: str, cost: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return costs [N], and each run's `metric` at those, [runs, N]. None if a run lacks either."""
    points = []
    for run in cast(list[TrainingRun], row):
        curve, totals = run.curves.get(metric, {}), run.curves.get(f"total/{cost}", {})
        steps = [step for step in curve if cost == "steps" or step in totals]
        if not steps:
            return None
        costs = steps if cost == "steps" else [totals[step] for step in steps]
        points.append((np.array(costs), np.array([curve[step] for step in steps])))
    # Seeds differ a little in what a step costs, so they are read where the shortest run logged.
    x = min((x for x, _ in points), key=lambda costs: costs[-1])
    return x, np.array([np.interp(x, *point) for point in points])
