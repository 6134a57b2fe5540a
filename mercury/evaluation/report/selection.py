"""Which runs share a row of a table: `--over` pools them, and `--best` keeps the best of some."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from mercury.errors import MercuryError, unknown
from mercury.evaluation.report.runs import (
    TRAINED,
    Run,
    differing_settings,
    identifying,
    settings_named,
)

# `--best` goes by the first of these that the runs have. The sign makes a higher value better.
_SCORES = {"accuracy": 1, "bound": -1, "causal": -1, "judge_perplexity": -1, "train/loss": -1}

Row = list[Run]
Item = TypeVar("Item")


class Selection(NamedTuple):
    """The rows of one table, the settings that it shows, and notes on how they were chosen."""

    rows: list[Row]
    names: list[str]
    notes: list[str]


def check_names(runs: Sequence[Run], over: Sequence[str], best: Sequence[str]) -> None:
    """Refuse a name that is not a setting in which the runs differ."""
    differing = differing_settings(runs)
    for flag, names in (("--over", over), ("--best", best)):
        for name in names:
            found = settings_named(runs, name)
            if not found:
                raise unknown("setting", name, {x for run in runs for x in run.settings})
            if not set(found) & set(differing):
                raise MercuryError(f"{flag} {name}: the runs do not differ in that setting")


def select(
    runs: Sequence[Run],
    over: Sequence[str] = (),
    best: Sequence[str] = (),
    kept: Collection[Run] = (),
) -> Selection:
    """Return a row for each run, or for those that differ only `over` some settings.

    Of the rows that differ only in the settings `best`, just the best one stays, and any of `kept`.
    """
    differing = differing_settings(runs)
    pooled, tuned = _expand(runs, over, differing), _expand(runs, best, differing)
    names = [name for name in differing if name not in pooled]

    def key(run: Run, ignored: Sequence[str]) -> str:
        # Models that differ in an ignored setting of training are in different folders too.
        spans_models = any(name.startswith(TRAINED) for name in ignored)
        own = identifying(run, differing) if spans_models else differing
        return repr([run.settings.get(name) for name in own if name not in ignored])

    rows = _grouped(runs, lambda run: key(run, pooled)) if pooled else [[run] for run in runs]
    if any(name.startswith(TRAINED) for name in pooled) and all(run.training for run in runs):
        names = [name for name in names if name != "checkpoint"]
    notes = []
    if pooled:
        notes.append(f"A row is the mean over {', '.join(pooled)}, and so are its intervals.")
    if tuned:
        winners, of_best = _best_rows(
            _grouped(rows, lambda row: key(row[0], pooled + tuned)), tuned
        )
        rows = [row for row in rows if row in winners or row[0] in kept]
        notes += of_best
    return Selection(rows, names, notes)


def _expand(runs: Sequence[Run], names: Sequence[str], differing: Collection[str]) -> list[str]:
    return [x for name in names for x in settings_named(runs, name) if x in differing]


def _grouped(items: Sequence[Item], key: Callable[[Item], str]) -> list[list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _best_rows(contests: list[list[Row]], tuned: Sequence[str]) -> tuple[list[Row], list[str]]:
    winners, notes = [], []
    for rivals in contests:
        runs = [run for row in rivals for run in row]
        metric = _metric_of(runs)
        if metric is None:
            raise MercuryError("--best needs runs with an accuracy, a likelihood or a loss")
        scores = [_score(row, metric) for row in rivals]
        winner = rivals[scores.index(max(scores))]
        winners.append(winner)
        notes.append(f"Each row has the best {', '.join(tuned)}, by {metric}.")
        for name in tuned:
            values = sorted({run.settings[name] for run in runs if _is_number(run, name)})
            if len(values) > 1 and winner[0].settings.get(name) in (values[0], values[-1]):
                notes.append(
                    f"A best {name} is at an end of its sweep, so a better may lie beyond."
                )
    return winners, list(dict.fromkeys(notes))


def score_of(row: Row) -> float:
    """Return the row's mean score, of which more is better, or 0 if it has none."""
    metric = _metric_of(row)
    return 0.0 if metric is None else _score(row, metric)


def _metric_of(runs: Sequence[Run]) -> str | None:
    scored = (name for name in _SCORES for run in runs if run.results.get(name) is not None)
    return next(scored, None)


def _is_number(run: Run, name: str) -> bool:
    return type(run.settings.get(name)) in (int, float)


def _score(row: Row, metric: str) -> float:
    """Return the row's mean score. A run that has diverged makes it the worst."""
    values = [run.results.get(metric) for run in row]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return _SCORES[metric] * statistics.fmean(finite) if len(finite) == len(row) else -math.inf
