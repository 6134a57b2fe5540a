"""The content of a report's tables. `formats.py` renders them as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mercury.evaluation.report.runs import Run, differing_settings, nearest_baseline
from mercury.evaluation.scores import (
    Z_95,
    Estimate,
    paired_difference,
    perplexity_of,
    wilson_interval,
)
from mercury.evaluation.tasks import TASKS

Metrics = Mapping[str, Any]  # A run's results, or a part of them with the same names.


class Column(NamedTuple):
    """A column of a table. A cell is text, a number, an `Estimate`, or None for a gap."""

    heading: str
    cells: list[Any]
    number_format: str | None = None  # For `str.format`. A column of text has None.


class Table(NamedTuple):
    """Columns of equal length, and the sentences that are printed below them."""

    columns: list[Column]
    notes: Sequence[str] = ()


class ColumnSpec(NamedTuple):
    """How a metric is shown."""

    heading: str
    number_format: str | None = None


_INTEGER = "{}"
_PERCENT = "{:.1%}"
_THROUGHPUT = "{:,.1f}"
_SECONDS = "{:.3g}"
_SPEED_UP = "{:.2f}x"

# Each of these maps a metric's name in `results.json` to its column.
_QUALITY_COLUMNS = {
    "strict_accuracy": ColumnSpec("strict", _PERCENT),
    "flexible_accuracy": ColumnSpec("flexible", _PERCENT),
    "pass_at_k": ColumnSpec("pass@k", _PERCENT),
    "majority_accuracy": ColumnSpec("majority", _PERCENT),
    "bound": ColumnSpec("bound (nats/token)", "{:.3f}"),
    "bound_monte_carlo_stderr": ColumnSpec("Monte Carlo error", "{:.3f}"),
    "bound_perplexity": ColumnSpec("perplexity at most", "{:.2f}"),
    "causal": ColumnSpec("causal (nats/token)", "{:.3f}"),
    "causal_perplexity": ColumnSpec("causal perplexity", "{:.2f}"),
    "judge_perplexity": ColumnSpec("judge perplexity", "{:.2f}"),
    "entropy": ColumnSpec("entropy", "{:.2f}"),
    "repetition": ColumnSpec("repetition", _PERCENT),
}
_FAILURE_COLUMNS = {
    "unparsed_rate": ColumnSpec("unparsed", _PERCENT),
    "truncated_rate": ColumnSpec("truncated", _PERCENT),
    "timeout_rate": ColumnSpec("timeout", _PERCENT),
    "empty_rate": ColumnSpec("empty", _PERCENT),
}
SPEED_COLUMNS = {
    "tokens_per_forward": ColumnSpec("tokens/pass", "{:.2f}"),
    "tokens_per_second": ColumnSpec("tokens/s", _THROUGHPUT),
}
COST_COLUMNS = {
    "first_token_seconds": ColumnSpec("first token (s)", _SECONDS),
    "latency_median_seconds": ColumnSpec("median (s)", _SECONDS),
    "latency_p95_seconds": ColumnSpec("p95 (s)", _SECONDS),
    "flops_per_token": ColumnSpec("FLOPs/token", "{:.2e}"),
}
_PUBLISHED_COLUMNS = {
    "accuracy": ColumnSpec("published accuracy", _PERCENT),
    "perplexity": ColumnSpec("published perplexity", "{:.2f}"),
    "tokens_per_second": ColumnSpec("published tokens/s", _THROUGHPUT),
    "source": ColumnSpec("source"),
}


def main_table(runs: Sequence[Run], baselines: Sequence[Run]) -> Table:
    """Return a row for each run: the settings that differ, then its quality, then its cost.

    Each run is compared with the nearest of `baselines`. A column with no value is left out.
    """
    results = [run.results for run in runs]
    baseline_of = {run: nearest_baseline(run, baselines) for run in runs}
    # With several baselines the rows are numbered, so that each can say which one it is against.
    row_number: dict[Run | None, int] = {}
    if len(baselines) > 1:
        row_number = {run: number for number, run in enumerate(runs, 1)}
    differences = [_accuracy_difference(run, baseline_of[run]) for run in runs]
    speed_ups, speed_up_notes = _speed_ups(baseline_of)
    published = [metrics.get("published") or {} for metrics in results]
    failure_columns = metric_columns(results, _FAILURE_COLUMNS)

    columns = [
        *_setting_columns(runs),
        Column("row", [row_number.get(run) for run in runs], _INTEGER),
        *_score_columns(results),
        *metric_columns(published, _PUBLISHED_COLUMNS),
        Column("against row", [row_number.get(baseline_of[run]) for run in runs], _INTEGER),
        Column("difference", differences, "{:+.1%}"),
        *(column for column in failure_columns if any(column.cells)),
        *metric_columns(results, SPEED_COLUMNS),
        Column("speed-up", speed_ups, _SPEED_UP),
        *metric_columns(results, COST_COLUMNS),
    ]
    notes = [_caption(runs), *speed_up_notes]
    if any(metrics.get("prompts_too_long") for metrics in results):
        notes.append("Some prompts exceeded the context, and count as wrong.")
    return Table(_without_empty(columns), notes)


def breakdown_tables(runs: Sequence[Run], baselines: Sequence[Run]) -> list[Table]:
    """Return a table for each group that the task scores by, such as a word problem's steps."""
    group_names = dict.fromkeys(name for run in runs for name in run.results.get("by", {}))
    baseline_of = {run: nearest_baseline(run, baselines) for run in runs}
    tables = []
    for name in group_names:
        if "," in name:  # A grid of two groups, such as "length,depth", is plotted instead.
            continue
        row_runs: list[Run] = []
        values: list[str] = []
        row_metrics: list[Metrics] = []
        speed_ups: list[float | None] = []
        for run in runs:
            for value, metrics in run.results.get("by", {}).get(name, {}).items():
                row_runs.append(run)
                values.append(value)
                row_metrics.append(metrics)
                baseline = baseline_of[run] if len(runs) > 1 else None
                speed_ups.append(_speed_up_in_group(run, baseline, name, value))
        if values:
            columns = [
                *_setting_columns(row_runs),
                Column(name, values),
                *_score_columns(row_metrics),
                *metric_columns(row_metrics, SPEED_COLUMNS),
                Column("speed-up", speed_ups, _SPEED_UP),
            ]
            tables.append(Table(_without_empty(columns)))
    return tables


def samples_table(runs: Sequence[Run], count: int) -> Table:
    """Return the first `count` replies of each run, unless the task's questions are private."""
    task_class = TASKS.get(runs[0].results["task"])
    if getattr(task_class, "private", False):
        return Table([], ["This task's text is left out, since replies quote its questions."])
    row_runs = [run for run in runs for _ in run.rows[:count]]
    rows = [row for run in runs for row in run.rows[:count]]
    columns = _setting_columns(row_runs)
    for name in ("id", "question", "text", "gold", "correct"):
        columns.append(Column(name, [_as_text(row.get(name)) for row in rows]))
    return Table(_without_empty(columns))


def accuracy_estimate(metrics: Metrics) -> Estimate | None:
    """Return the accuracy with Wilson's interval, or None if the task has no accuracy."""
    accuracy = metrics.get("accuracy")
    if accuracy is None:
        return None
    low, high = wilson_interval(accuracy, metrics["n"])
    return Estimate(accuracy, low, high)


def metric_columns(rows: Sequence[Metrics], specs: Mapping[str, ColumnSpec]) -> list[Column]:
    """Return a column for each metric of `specs`, with a cell for each of `rows`."""
    # If the rows agree on k, a heading says "pass@5" in place of "pass@k".
    k_values = {metrics["k"] for metrics in rows if "k" in metrics}
    k = k_values.pop() if len(k_values) == 1 else "k"
    return [
        Column(
            spec.heading.replace("@k", f"@{k}"),
            [_metric_cell(metrics, name) for metrics in rows],
            spec.number_format,
        )
        for name, spec in specs.items()
    ]


def _metric_cell(metrics: Metrics, name: str) -> Any:
    """Return a metric, as an `Estimate` if its standard error is known."""
    log_name = name.removesuffix("_perplexity")
    if log_name != name and metrics.get(f"{log_name}_stderr"):
        # The standard error is that of the logarithm, so the interval is found there.
        return Estimate(*map(perplexity_of, _metric_cell(metrics, log_name)))
    value = metrics.get(name)
    standard_error = metrics.get(f"{name}_stderr")
    if value is None or standard_error is None:
        return value
    return Estimate(value, value - Z_95 * standard_error, value + Z_95 * standard_error)


def _setting_columns(runs: Sequence[Run]) -> list[Column]:
    names = dict.fromkeys(["task", "label", *differing_settings(runs)])
    return [Column(name, [_as_text(run.settings.get(name)) for run in runs]) for name in names]


def _score_columns(rows: Sequence[Metrics]) -> list[Column]:
    return [
        Column("n", [metrics["n"] for metrics in rows], _INTEGER),
        Column("accuracy", [accuracy_estimate(metrics) for metrics in rows], _PERCENT),
        *metric_columns(rows, _QUALITY_COLUMNS),
    ]


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:g}"
    return json.dumps(value, ensure_ascii=False)


def _without_empty(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if any(cell is not None for cell in column.cells)]


def _accuracy_difference(run: Run, baseline: Run | None) -> Estimate | None:
    """Return the run's accuracy less the baseline's, over the items that both have."""
    if baseline is None or baseline is run:
        return None
    shared_ids = run.scores.keys() & baseline.scores.keys()
    differences = [run.scores[item_id] - baseline.scores[item_id] for item_id in shared_ids]
    return paired_difference(differences) if differences else None


def _speed_ups(baseline_of: Mapping[Run, Run | None]) -> tuple[list[float | None], list[str]]:
    """Return each run's throughput over its baseline's, and notes on why any is left out."""
    speed_ups: list[float | None] = []
    notes = []
    for run, baseline in baseline_of.items():
        speed_up = None
        if baseline is not None and len(baseline_of) > 1:
            speed = run.results.get("tokens_per_second")
            baseline_speed = baseline.results.get("tokens_per_second")
            if speed and baseline_speed:
                mismatch = None if baseline is run else run.timing_mismatch(baseline)
                if mismatch:
                    notes.append(f"No speed-up is given for runs timed {mismatch}.")
                else:
                    speed_up = speed / baseline_speed
        speed_ups.append(speed_up)
    return speed_ups, list(dict.fromkeys(notes))


def _speed_up_in_group(run: Run, baseline: Run | None, name: str, value: str) -> float | None:
    """Return the run's throughput over the baseline's, on the items whose `name` is `value`."""
    if baseline is None or run.timing_mismatch(baseline):
        return None
    speed, baseline_speed = (
        one.results.get("by", {}).get(name, {}).get(value, {}).get("tokens_per_second")
        for one in (run, baseline)
    )
    return speed / baseline_speed if speed and baseline_speed else None


def _caption(runs: Sequence[Run]) -> str:
    """Return a note on what all the runs share: the data, and perhaps the machine and the batch."""
    data = runs[0].results.get("data") or {}
    differing = differing_settings(runs)
    shared = {name: value for name, value in runs[0].settings.items() if name not in differing}
    parts = [
        f"Data {str(data.get('sha256'))[:8]}",
        data.get("release"),
        " to ".join(data.get("dates", ())),
    ]
    if "machine" in shared:
        parts.append(str(shared["machine"]))
    if "batch_size" in shared:
        parts.append(f"batch {shared['batch_size']}")
    return f"Brackets are 95% intervals. {'; '.join(part for part in parts if part)}."
