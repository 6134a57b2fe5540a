"""From graded rows to a task's scores, and how sure one can be of them.

The unit is the item: its samples share its difficulty, so they are averaged first.
"""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

Z = 1.959964  # for 95%


def by_item(rows: Iterable[Row]) -> dict[int, list[Row]]:
    items = collections.defaultdict(list)
    for row in rows:
        items[row["id"]].append(row)
    return items


def item_scores(rows: Iterable[Row], column: str = "correct") -> dict[int, float]:
    return {n: statistics.fmean(row[column] for row in own) for n, own in by_item(rows).items()}


def score(rows: Sequence[Row], k: int | None, votes: bool) -> dict[str, Any]:
    items, scores = list(by_item(rows).values()), list(item_scores(rows).values())
    figures: dict[str, Any] = {
        **_accuracy(rows),
        "accuracy_stderr": statistics.pstdev(scores) / math.sqrt(len(scores)),
        "unparsed_rate": statistics.fmean(row["answer"] is None for row in rows),
        "timeout_rate": statistics.fmean(row.get("note") == "timeout" for row in rows),
    }
    if "strict" in rows[0]:
        figures["strict_accuracy"] = statistics.fmean(item_scores(rows, "strict").values())
    if len(rows) > len(items):
        k = k or min(map(len, items))
        counts = [(len(own), sum(row["correct"] for row in own)) for own in items]
        figures |= {"k": k, "pass_at_k": statistics.fmean(pass_at(k, *pair) for pair in counts)}
        if votes:
            figures["majority_accuracy"] = statistics.fmean(map(_wins_the_vote, items))
    groups: dict[str, dict[Any, list[Row]]] = collections.defaultdict(dict)
    for row in rows:
        for name, value in row.get("groups", {}).items():
            groups[name].setdefault(value, []).append(row)
    if groups:
        figures["by"] = {
            name: {str(value): _accuracy(parts[value]) for value in sorted(parts, key=in_order)}
            for name, parts in groups.items()
        }
    return figures


def in_order(value: Any) -> tuple[float, str]:
    """A key that sorts numbers by size, and everything else as text."""
    return (value, "") if isinstance(value, int | float) else (0, str(value))


def _accuracy(rows: Sequence[Row]) -> dict[str, Any]:
    scores = item_scores(rows)
    return {"n": len(scores), "accuracy": statistics.fmean(scores.values())}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _wins_the_vote(samples: Sequence[Row]) -> bool:
    """A tie goes to the earliest sample, and one without an answer has no vote."""
    tally = collections.Counter(row["answer"] for row in samples if row["answer"] is not None)
    winner = max(tally, key=tally.__getitem__, default=None)
    return any(row["correct"] for row in samples if row["answer"] == winner)


def interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's, which has a width at 0% and 100% too."""
    centre, spread = (
        share + Z**2 / (2 * count),
        share * (1 - share) / count + (Z / (2 * count)) ** 2,
    )
    low, high = ((centre + sign * Z * math.sqrt(spread)) / (1 + Z**2 / count) for sign in (-1, 1))
    return max(low, 0), min(high, 1)


def paired(differences: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and Agresti and Min's interval: half a pair is added to each of four outcomes."""
    count, mean = len(differences) + 2, statistics.fmean(differences)
    centre = sum(differences) / count
    variance = (sum(x * x for x in differences) + 1) / count - centre**2
    half = Z * math.sqrt(variance / count)
    return mean, max(centre - half, -1), min(centre + half, 1)
