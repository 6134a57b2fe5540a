"""A task's scores from its graded rows, and their confidence intervals.

The statistical unit is the item, not the row. The samples of one item share its difficulty and are
not independent, so they are averaged first.
"""

import collections
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

GradedRow = Mapping[str, Any]
SameValue = Callable[[str, str], bool]  # Says whether two spellings are one answer.

Z_95 = 1.959964  # A 95% interval reaches this many standard errors to each side.
_MAX_NATS = 700  # `math.exp` overflows a little above this.


class Estimate(NamedTuple):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


def accuracy_metrics(
    rows: Sequence[GradedRow], k: int | None, votes: bool, same_value: SameValue | None = None
) -> dict[str, Any]:
    """Return the accuracy of `rows`, and the other scores of `results.json` that apply to them.

    Where an item has several samples there is also pass@`k`, by default over all of them, and with
    `votes` the accuracy of the majority's answer. Given `same_value`, equal answers vote together
    however they are spelt.
    """
    scores = list(item_scores(rows).values())
    metrics: dict[str, Any] = {
        **_count_and_accuracy(rows),
        "accuracy_stderr": statistics.pstdev(scores) / math.sqrt(len(scores)),
        "unparsed_rate": statistics.fmean(row["answer"] is None for row in rows),
        "timeout_rate": statistics.fmean(row.get("note") == "timeout" for row in rows),
    }
    for rule in ("strict", "flexible"):
        if all(rule in row for row in rows):
            metrics[f"{rule}_accuracy"] = statistics.fmean(item_scores(rows, rule).values())

    items = list(_rows_by_item(rows).values())
    if len(rows) > len(items):
        k = k or min(len(samples) for samples in items)
        metrics["k"] = k
        metrics["pass_at_k"] = statistics.fmean(_pass_at_k(samples, k) for samples in items)
        if votes:
            outcomes = (_majority_is_correct(samples, same_value) for samples in items)
            metrics["majority_accuracy"] = statistics.fmean(outcomes)

    by_group = _accuracy_by_group(rows)
    if by_group:
        metrics["by"] = by_group
    return metrics


def item_scores(rows: Iterable[GradedRow], column: str = "correct") -> dict[int, float]:
    """Return the mean of `column` over each item's samples, by the item's id."""
    return {
        item_id: statistics.fmean(row[column] for row in samples)
        for item_id, samples in _rows_by_item(rows).items()
    }


def wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a `proportion` p that was observed on `count` items.

        (p + z^2 / 2n  +-  z sqrt(p (1 - p) / n + (z / 2n)^2)) / (1 + z^2 / n)

    Unlike the normal approximation, it has a width at 0% and at 100% too.
    """
    centre = proportion + Z_95**2 / (2 * count)
    variance = proportion * (1 - proportion) / count + (Z_95 / (2 * count)) ** 2
    half_width = Z_95 * math.sqrt(variance)
    scale = 1 + Z_95**2 / count
    return max((centre - half_width) / scale, 0), min((centre + half_width) / scale, 1)


def paired_difference(differences: Sequence[float]) -> Estimate:
    """Return the mean of two runs' `differences` in score on each item, with a 95% interval.

    The interval is Agresti and Min's. It adds half an item to each of the four outcomes (both runs
    right, both wrong, and either one alone right). That adds 2 to the count, nothing to the sum of
    the differences, and 1 to the sum of their squares.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference * difference for difference in differences) + 1) / count - centre**2
    half_width = Z_95 * math.sqrt(variance / count)
    return Estimate(
        statistics.fmean(differences), max(centre - half_width, -1), min(centre + half_width, 1)
    )


def mean_estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of two or more independent `values`, with Student's 95% interval."""
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    half_width = float(stdtrit(len(values) - 1, 0.975)) * math.sqrt(variance / len(values))
    return Estimate(mean, mean - half_width, mean + half_width)


def paired_speed_up(rows: Sequence[GradedRow], baseline: Sequence[GradedRow]) -> Estimate | None:
    """Return the ratio of two runs' tokens per second, or None if they share fewer than 2 items.

    The interval is the delta method's for the ratio's logarithm, over the items. It says how much
    the ratio depends on the prompts, and cannot show that a machine's speed drifted between runs.
    """
    ratio = 1.0
    influence: dict[int, float] = collections.defaultdict(float)
    for of_run, power in ((rows, 1), (baseline, -1)):
        for column, sign in (("tokens", power), ("seconds", -power)):
            total = sum(row.get(column) or 0 for row in of_run)
            if not total:
                return None
            ratio *= float(total) ** sign
            for row in of_run:
                influence[row["id"]] += sign * (row.get(column) or 0) / total
    count = len(influence)
    if count < 2:
        return None
    factor = math.exp(Z_95 * math.sqrt(count * statistics.variance(influence.values())))
    return Estimate(ratio, ratio / factor, ratio * factor)


def perplexity_of(nats_per_token: float) -> float:
    """Return exp(`nats_per_token`), capped so that it stays finite."""
    return math.exp(min(nats_per_token, _MAX_NATS))


def natural_sort_key(value: Any) -> tuple[float, str]:
    """Return a key that sorts numbers by size, and every other value as text."""
    return (value, "") if isinstance(value, int | float) else (0, str(value))


def _rows_by_item(rows: Iterable[GradedRow]) -> dict[int, list[GradedRow]]:
    samples_of = collections.defaultdict(list)
    for row in rows:
        samples_of[row["id"]].append(row)
    return samples_of


def _count_and_accuracy(rows: Sequence[GradedRow]) -> dict[str, Any]:
    scores = item_scores(rows)
    return {"n": len(scores), "accuracy": statistics.fmean(scores.values())}


def _accuracy_by_group(rows: Sequence[GradedRow]) -> dict[str, dict[str, Any]]:
    """Return the accuracy for each value of each group, such as `["subject"]["Algebra"]`."""
    groups: dict[str, dict[Any, list[GradedRow]]] = collections.defaultdict(dict)
    for row in rows:
        for name, value in row.get("groups", {}).items():
            groups[name].setdefault(value, []).append(row)
    return {
        name: {
            str(value): _count_and_accuracy(rows_by_value[value])
            for value in sorted(rows_by_value, key=natural_sort_key)
        }
        for name, rows_by_value in groups.items()
    }


def _pass_at_k(samples: Sequence[GradedRow], k: int) -> float:
    """Return the probability that `k` of the samples include a correct one (Chen et al., 2021)."""
    num_wrong = sum(not row["correct"] for row in samples)
    return 1 - math.comb(num_wrong, k) / math.comb(len(samples), k)


def _majority_is_correct(samples: Sequence[GradedRow], same_value: SameValue | None) -> bool:
    """Return whether the commonest answer is correct.

    A tie goes to the earliest sample, and a sample without an answer has no vote. A row's `vote`
    stands in for its answer where a letter means something else in each sample.
    """
    voters = [row for row in samples if row["answer"] is not None]
    num_correct = sum(row["correct"] for row in voters)
    is_open = 0 < num_correct <= len(voters) / 2  # Comparing values is slow, and often needless.
    groups: list[list[GradedRow]] = []
    group_of_vote: dict[str, list[GradedRow]] = {}
    for row in voters:
        vote = row.get("vote", row["answer"])
        if vote not in group_of_vote:
            equal = (
                group
                for group in groups
                if same_value is not None
                and group[0]["correct"] == row["correct"]
                # Correct answers all equal the reference.
                and (row["correct"] or (is_open and same_value(group[0]["answer"], vote)))
            )
            group_of_vote[vote] = next(equal, [])
            if not group_of_vote[vote]:
                groups.append(group_of_vote[vote])
        group_of_vote[vote].append(row)
    return any(row["correct"] for row in max(groups, key=len, default=[]))
