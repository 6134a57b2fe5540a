"""Evaluations side by side, as one Markdown table per task."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError
from mercury.evaluation.results import RESULTS, read_results

Results = dict[str, Any]

_FIGURES = {  # name: heading, format
    "n": ("n", "{:d}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "unparsed_rate": ("unparsed", "{:.1%}"),
    "truncated_rate": ("truncated", "{:.1%}"),
    "tokens_per_forward": ("tokens/pass", "{:.2f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "bound": ("bound (nats/token)", "{:.3f}"),
    "bound_perplexity": ("perplexity at most", "{:.2f}"),
    "causal": ("causal (nats/token)", "{:.3f}"),
    "causal_perplexity": ("causal perplexity", "{:.2f}"),
}
_DIFFUSION_ONLY = ("refinement_steps", "block_size", "threshold")


def find_results(places: Iterable[Path]) -> list[Results]:
    files: dict[Path, None] = {}
    for place in places:
        found = [place] if place.is_file() else sorted(place.rglob(RESULTS))
        if not found:
            raise MercuryError(f"no {RESULTS} in {place}")
        files |= dict.fromkeys(path.resolve() for path in found)
    return [read_results(path) for path in files]


def report(results: Sequence[Results]) -> str:
    ordered = sorted(results, key=lambda result: result["task"])
    groups = itertools.groupby(ordered, lambda result: result["task"])
    return "\n\n".join(_table(task, list(group)) for task, group in groups)


def _table(task: str, results: list[Results]) -> str:
    """A column for each setting that differs between the rows, then the figures."""
    settings = [_settings(result) for result in results]
    names = dict.fromkeys(name for one in settings for name in one)
    varied = [n for n in names if len({repr(one[n]) for one in settings if n in one}) > 1]
    figures = [name for name in _FIGURES if any(r.get(name) is not None for r in results)]
    pairs = sorted(
        zip(settings, results, strict=True),
        key=lambda pair: [_sort_key(pair[0].get(name)) for name in varied],
    )
    rows = [["task", *varied, *(_FIGURES[name][0] for name in figures)]]
    for own, result in pairs:
        cells = ["-" if own.get(name) is None else str(own[name]) for name in varied]
        rows.append([task, *cells, *(_cell(result, name) for name in figures)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _settings(result: Results) -> dict[str, Any]:
    causal = result["settings"].get("sampler") == "autoregressive"
    return {k: v for k, v in result["settings"].items() if not (causal and k in _DIFFUSION_ONLY)}


def _sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))


def _cell(result: Results, name: str) -> str:
    numbers = result.get(name), result.get(f"{name}_stderr")
    return " ± ".join(_FIGURES[name][1].format(x) for x in numbers if x is not None) or "-"
