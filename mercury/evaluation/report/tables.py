"""The content of a report's tables. `formats.py` renders them as text."""

import itertools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mercury.evaluation.report.runs import TRAINED, Run, differing_settings, nearest_baseline
from mercury.evaluation.report.selection import Row, Selection
from mercury.evaluation.scores import (
    Z_95,
    Estimate,
    mean_estimate,
    paired_difference,
    paired_speed_up,
    perplexity_of,
    wilson_interval,
)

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


_INTEGER = "{:.0f}"
_NATS = "{:.3f}"
_PERCENT = "{:.1%}"
_THROUGHPUT = "{:,.1f}"
_SECONDS = "{:.3g}"
_SPEED_UP = "{:.2f}x"

# Each of these maps a metric's name in `results.json` to its column.
_QUALITY_COLUMNS = {
    "cell_accuracy": ColumnSpec("blank cells", _PERCENT),
    "strict_accuracy": ColumnSpec("strict", _PERCENT),
    "flexible_accuracy": ColumnSpec("flexible", _PERCENT),
    "pass_at_k": ColumnSpec("pass@k", _PERCENT),
    "majority_accuracy": ColumnSpec("majority", _PERCENT),
    "bound": ColumnSpec("bound (nats/token)", _NATS),
    "bound_monte_carlo_stderr": ColumnSpec("Monte Carlo error", "{:.3f}"),
    "bound_perplexity": ColumnSpec("perplexity at most", "{:.2f}"),
    "causal": ColumnSpec("causal (nats/token)", _NATS),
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
_COMPUTE_COLUMNS = {
    "parameters": ColumnSpec("parameters", "{:,.0f}"),
    "steps": ColumnSpec("steps", "{:,.0f}"),
    "tokens": ColumnSpec("tokens", "{:.2e}"),
    "flops": ColumnSpec("FLOPs", "{:.2e}"),
    "seconds": ColumnSpec("seconds", "{:,.0f}"),
}
_TRAINED_COLUMNS = {
    "parameters": _COMPUTE_COLUMNS["parameters"],
    "flops": ColumnSpec("training FLOPs", "{:.2e}"),
}
_VALIDATION_COLUMNS = {
    **{name: _QUALITY_COLUMNS[name] for name in ("bound", "causal")},
    "accuracy": ColumnSpec("accuracy", _PERCENT),
    "cell_accuracy": _QUALITY_COLUMNS["cell_accuracy"],
    "tokens_per_forward": SPEED_COLUMNS["tokens_per_forward"],
    "accepted": ColumnSpec("drafted tokens accepted", "{:.2f}"),
}
# When runs are pooled, these columns get an interval even if a single run has none.
_SCORE_HEADINGS = {"accuracy", "blank cells", "drafted tokens accepted"}
_PUBLISHED_COLUMNS = {
    "accuracy": ColumnSpec("published accuracy", _PERCENT),
    "perplexity": ColumnSpec("published perplexity", "{:.2f}"),
    "tokens_per_second": ColumnSpec("published tokens/s", _THROUGHPUT),
    "source": ColumnSpec("source"),
}


def main_table(selection: Selection, baselines: Sequence[Run]) -> Table:
    """Return the evaluations' rows: the settings that differ, then quality, then cost.

    Each run is compared with the nearest of `baselines`. A column with no value is left out.
    """
    rows = selection.rows
    runs = [run for row in rows for run in row]
    results = [run.results for run in runs]
    baseline_of = {run: nearest_baseline(run, baselines) for run in runs}
    # With several baselines the rows are numbered, so that each can say which one it is against.
    row_number: dict[Run | None, int] = {}
    if sum(row[0] in baselines for row in rows) > 1:
        row_number = {run: number for number, row in enumerate(rows, 1) for run in row}
    differences = [_accuracy_difference(run, baseline_of[run]) for run in runs]
    speed_ups, speed_up_notes = _speed_ups(baseline_of)
    published = [metrics.get("published") or {} for metrics in results]
    failure_columns = metric_columns(results, _FAILURE_COLUMNS)
    trained = metric_columns([run.training for run in runs], _TRAINED_COLUMNS)

    scores = [
        *(trained if any(name.startswith(TRAINED) for name in differing_settings(runs)) else ()),
        *_score_columns(results),
        *metric_columns(published, _PUBLISHED_COLUMNS),
    ]
    comparisons = [
        Column("difference", differences, "{:+.1%}"),
        *(column for column in failure_columns if any(column.cells)),
        *metric_columns(results, SPEED_COLUMNS),
        Column("speed-up", speed_ups, _SPEED_UP),
        *metric_columns(results, COST_COLUMNS),
    ]
    columns = [
        *_row_headings(selection, ["task", "label"]),
        Column("row", [row_number.get(row[0]) for row in rows], _INTEGER),
        *(_pooled(column, rows) for column in scores),
        Column("against row", [row_number.get(baseline_of[row[0]]) for row in rows], _INTEGER),
        *(_pooled(column, rows) for column in comparisons),
    ]
    notes = [_caption(runs), *selection.notes, *speed_up_notes]
    if any(metrics.get("prompts_too_long") for metrics in results):
        notes.append("Some prompts exceeded the context, and count as wrong.")
    return Table(without_empty(columns), notes)


def training_table(selection: Selection) -> Table:
    """Return the training runs' rows: the settings that differ, the compute, and the scores."""
    runs = [run for row in selection.rows for run in row]
    results = [run.results for run in runs]
    columns = [
        *metric_columns([run.training for run in runs], _COMPUTE_COLUMNS),
        *metric_columns(results, _VALIDATION_COLUMNS),
    ]
    if not any(name in metrics for name in _VALIDATION_COLUMNS for metrics in results):
        columns += metric_columns(results, {"train/loss": ColumnSpec("training loss", _NATS)})
    headings = _row_headings(selection, [])
    if not selection.names and len(runs) == len(selection.rows):
        headings = [Column("run", [run.folder.name for run in runs])]
    columns = headings + [_pooled(column, selection.rows) for column in columns]
    notes = ["Brackets are 95% intervals. Scores are those of the last validation."]
    return Table(without_empty(columns), notes + selection.notes)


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
                *setting_columns(row_runs),
                Column(name, values),
                *_score_columns(row_metrics),
                *metric_columns(row_metrics, SPEED_COLUMNS),
                Column("speed-up", speed_ups, _SPEED_UP),
            ]
            tables.append(Table(without_empty(columns)))
    return tables


def accuracy_estimate(metrics: Metrics) -> Estimate | None:
    """Return the accuracy with Wilson's interval, or None if the task has no accuracy."""
    accuracy = metrics.get("accuracy")
    if accuracy is None:
        return None
    low, high = wilson_interval(accuracy, metrics["n"])
    return Estimate(accuracy, low, high)


def pooled_estimate(cells: Sequence[Any], is_share: bool, is_ratio: bool = False) -> Any:
    """Return the mean of several runs' numbers or estimates, with an interval over those runs.

    Runs that agree exactly, as greedy ones do, say no more than one of them, and keep its interval.
    """
    values = [cell.value if isinstance(cell, Estimate) else cell for cell in cells]
    if len(set(values)) == 1:
        return cells[0]
    if is_ratio:
        return Estimate(*map(perplexity_of, mean_estimate([math.log(x) for x in values])))
    mean, low, high = mean_estimate(values)
    return Estimate(mean, max(low, 0), min(high, 1)) if is_share else Estimate(mean, low, high)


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


def setting_columns(runs: Sequence[Run], names: Sequence[str] | None = None) -> list[Column]:
    """Return the runs' values of `names`: by default the task, the label and whatever differs."""
    names = ["task", "label", *differing_settings(runs)] if names is None else names
    return [
        Column(name, [as_text(run.settings.get(name)) for run in runs])
        for name in dict.fromkeys(names)
    ]


def _row_headings(selection: Selection, always: Sequence[str]) -> list[Column]:
    """Return the settings of each row, and if runs are pooled how many each row has."""
    columns = [
        Column(name, [_shared_setting(row, name) for row in selection.rows])
        for name in dict.fromkeys([*always, *selection.names])
    ]
    sizes = [len(row) for row in selection.rows]
    return [*columns, Column("runs", sizes, _INTEGER)] if max(sizes) > 1 else columns


def _shared_setting(row: Row, name: str) -> str | None:
    texts = {as_text(run.settings.get(name)) for run in row}
    return texts.pop() if len(texts) == 1 else None


def _pooled(column: Column, rows: Sequence[Row]) -> Column:
    """Turn a column with a cell for each run into one with a cell for each row."""
    if all(len(row) == 1 for row in rows):
        return column
    has_intervals = column.heading in _SCORE_HEADINGS
    has_intervals |= any(isinstance(cell, Estimate) for cell in column.cells)

    def pool(cells: list[Any]) -> Any:
        values = [cell.value if isinstance(cell, Estimate) else cell for cell in cells]
        if None in values:
            return None
        if column.number_format is None:
            return values[0] if len(set(values)) == 1 else "several"
        if not has_intervals:
            return statistics.fmean(values)
        is_ratio = column.number_format == _SPEED_UP or "perplexity" in column.heading
        return pooled_estimate(cells, column.number_format == _PERCENT, is_ratio)

    cells = iter(column.cells)
    return column._replace(cells=[pool(list(itertools.islice(cells, len(row)))) for row in rows])


def _score_columns(rows: Sequence[Metrics]) -> list[Column]:
    return [
        Column("n", [metrics["n"] for metrics in rows], _INTEGER),
        Column("accuracy", [accuracy_estimate(metrics) for metrics in rows], _PERCENT),
        *metric_columns(rows, _QUALITY_COLUMNS),
    ]


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:g}"
    return json.dumps(value, ensure_ascii=False)


def without_empty(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if any(cell is not None for cell in column.cells)]


def _accuracy_difference(run: Run, baseline: Run | None) -> Estimate | None:
    """Return the run's accuracy less the baseline's, over the items that both have."""
    if baseline is None or baseline is run:
        return None
    shared_ids = run.scores.keys() & baseline.scores.keys()
    differences = [run.scores[item_id] - baseline.scores[item_id] for item_id in shared_ids]
    return paired_difference(differences) if differences else None


def _speed_ups(baseline_of: Mapping[Run, Run | None]) -> tuple[list[Any], list[str]]:
    """Return each run's throughput over its baseline's, and notes on why any is left out."""
    speed_ups = []
    notes = []
    for run, baseline in baseline_of.items():
        speed_up: Estimate | float | None = None
        if baseline is not None and len(baseline_of) > 1:
            speed = run.results.get("tokens_per_second")
            baseline_speed = baseline.results.get("tokens_per_second")
            if speed and baseline_speed:
                mismatch = None if baseline is run else run.timing_mismatch(baseline)
                if mismatch:
                    notes.append(f"No speed-up is given for runs timed {mismatch}.")
                elif baseline is run:
                    speed_up = 1.0
                else:
                    speed_up = paired_speed_up(run.rows, baseline.rows) or speed / baseline_speed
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
