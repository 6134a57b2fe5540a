"""What a report's tables hold, whatever their format."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mercury.evaluation.report.runs import Run, nearest, varied
from mercury.evaluation.scores import Z, interval, paired
from mercury.evaluation.tasks import TASKS


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


class Column(NamedTuple):
    heading: str
    cells: list[Any]  # None is a gap
    style: str | None = None  # a format for numbers; None for text


class Table(NamedTuple):
    columns: list[Column]
    notes: Sequence[str] = ()


_SHARE, _RATE, _SECONDS = "{:.1%}", "{:,.1f}", "{:.3g}"
_QUALITY = {  # a name in the results: its heading and style
    "strict_accuracy": ("strict", _SHARE),
    "pass_at_k": ("pass@k", _SHARE),
    "majority_accuracy": ("majority", _SHARE),
    "bound": ("bound (nats/token)", "{:.3f}"),
    "bound_perplexity": ("perplexity at most", "{:.2f}"),
    "causal": ("causal (nats/token)", "{:.3f}"),
    "causal_perplexity": ("causal perplexity", "{:.2f}"),
    "judge_perplexity": ("judge perplexity", "{:.2f}"),
    "entropy": ("entropy", "{:.2f}"),
    "repetition": ("repetition", _SHARE),
}
_MISHAPS = {
    f"{name}_rate": (name, _SHARE) for name in ("unparsed", "truncated", "timeout", "empty")
}
SPEED = {"tokens_per_forward": ("tokens/pass", "{:.2f}"), "tokens_per_second": ("tokens/s", _RATE)}
COST = {
    "first_token_seconds": ("first token (s)", _SECONDS),
    "latency_median_seconds": ("median (s)", _SECONDS),
    "latency_p95_seconds": ("p95 (s)", _SECONDS),
    "flops_per_token": ("FLOPs/token", "{:.2e}"),
}
_PUBLISHED = {
    "accuracy": ("published accuracy", _SHARE),
    "perplexity": ("published perplexity", "{:.2f}"),
    "tokens_per_second": ("published tokens/s", _RATE),
    "source": ("source", None),
}


def main_table(runs: Sequence[Run], candidates: Sequence[Run]) -> Table:
    """A column for each setting that differs between the runs, then quality, then cost."""
    results, bases = [run.results for run in runs], [nearest(run, candidates) for run in runs]
    pairs, several = list(zip(runs, bases, strict=True)), len(candidates) > 1
    refusals: dict[str, None] = {}
    columns = [
        *_names(runs),
        Column("row", [n if several else None for n, _ in enumerate(runs, 1)], "{}"),
        Column("n", [own["n"] for own in results], "{}"),
        Column("accuracy", list(map(accuracy_of, results)), _SHARE),
        *_figures(results, _QUALITY),
        *_figures([own.get("published") or {} for own in results], _PUBLISHED),
        Column("against row", [runs.index(b) + 1 if b and several else None for b in bases], "{}"),
        Column("difference", [_difference(*pair) for pair in pairs], "{:+.1%}"),
        *(column for column in _figures(results, _MISHAPS) if any(column.cells)),
        *_figures(results, SPEED),
        Column("speed-up", [_ratio(*pair, refusals) for pair in pairs if runs[1:]], "{:.2f}x"),
        *_figures(results, COST),
    ]
    notes = [_context(runs), *(f"No speed-up is given for runs timed {why}." for why in refusals)]
    if any(own.get("prompts_too_long") for own in results):
        notes.append("Some prompts exceeded the context, and count as wrong.")
    return Table(_filled(columns), notes)


def breakdowns(runs: Sequence[Run]) -> list[Table]:
    """Figures for each value of a group, such as a word problem's steps."""
    tables = []
    for name in dict.fromkeys(n for run in runs for n in run.results.get("by", {}) if "," not in n):
        parts = [(r, *pair) for r in runs for pair in r.results.get("by", {}).get(name, {}).items()]
        owners, values, figures = zip(*parts, strict=True) if parts else ((), (), ())
        columns = [
            *_names(owners),
            Column(name, list(values)),
            Column("n", [own["n"] for own in figures], "{}"),
            Column("accuracy", list(map(accuracy_of, figures)), _SHARE),
            *_figures(figures, _QUALITY),
        ]
        tables += [Table(_filled(columns))] if parts else []
    return tables


def samples_table(runs: Sequence[Run], count: int) -> Table:
    if getattr(TASKS.get(runs[0].results["task"]), "private", False):
        return Table([], ["This task's text is left out, since replies quote its questions."])
    owners, rows = (
        [r for r in runs for _ in r.rows[:count]],
        [x for r in runs for x in r.rows[:count]],
    )
    shown = ("id", "question", "text", "gold", "correct")
    own = [Column(name, [_text(row.get(name)) for row in rows]) for name in shown]
    return Table(_filled([*_names(owners), *own]))


def accuracy_of(figures: dict[str, Any]) -> Estimate | None:
    share = figures.get("accuracy")
    return None if share is None else Estimate(share, *interval(share, figures["n"]))


def _names(runs: Sequence[Run]) -> list[Column]:
    names = dict.fromkeys(["task", "label", *varied(runs)])
    return [Column(name, [_text(run.settings.get(name)) for run in runs]) for name in names]


def _text(value: Any) -> str | None:
    if isinstance(value, float):
        return f"{value:g}"
    return (
        value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


def _figures(results: Sequence[dict[str, Any]], wanted: dict[str, Any]) -> list[Column]:
    def cell(own: dict[str, Any], name: str) -> Any:
        if (stream := name.removesuffix("_perplexity")) != name and own.get(f"{stream}_stderr"):
            return Estimate(*(math.exp(min(nats, 700)) for nats in cell(own, stream)))
        value, error = own.get(name), own.get(f"{name}_stderr")
        return (
            value
            if value is None or error is None
            else Estimate(value, value - Z * error, value + Z * error)
        )

    ks = {own["k"] for own in results if "k" in own}
    k = f"@{ks.pop()}" if len(ks) == 1 else "@k"
    return [
        Column(heading.replace("@k", k), [cell(own, name) for own in results], style)
        for name, (heading, style) in wanted.items()
    ]


def _filled(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if any(cell is not None for cell in column.cells)]


def _difference(run: Run, base: Run | None) -> Estimate | None:
    """Over the items that both have."""
    if base is None or base is run:
        return None
    differences = [run.scores[n] - base.scores[n] for n in run.scores.keys() & base.scores.keys()]
    return Estimate(*paired(differences)) if differences else None


def _ratio(run: Run, base: Run | None, refusals: dict[str, None]) -> float | None:
    ours, theirs = (one and one.results.get("tokens_per_second") for one in (run, base))
    if base is None or not (ours and theirs):
        return None
    if base is not run and (why := run.timed_unlike(base)):
        refusals[why] = None
        return None
    return ours / theirs


def _context(runs: Sequence[Run]) -> str:
    data, first, differs = runs[0].results.get("data") or {}, runs[0].settings, varied(runs)
    facts = [
        f"Data {str(data.get('sha256'))[:8]}",
        data.get("release"),
    ]
    facts += [" to ".join(data.get("dates", ()))]
    shared = {"machine": "{}", "batch_size": "batch {}"}
    facts += [s.format(first[n]) for n, s in shared.items() if n in first and n not in differs]
    return f"Brackets are 95% intervals. {'; '.join(filter(None, facts))}."
