"""What a run's replies cost in passes, FLOPs and time.

Every cost is stored in its reply's row, and the totals are computed from the rows alone. That way
they survive a resume, and add up over several workers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mercury.data.rows import Fields

# The `finish_reason` of a row whose prompt leaves no room for a reply in the model's context.
PROMPT_TOO_LONG = "prompt_too_long"


def cost_metrics(rows: Sequence[Fields]) -> dict[str, Any]:
    """Return the throughput, the latencies and the work per token of a run's rows.

    Only the tokens of the replies are counted, and they are charged with all the work that was
    done for them, including the prefill. A metric that cannot be computed is NaN.
    """
    answered = [row for row in rows if row["finish_reason"] != PROMPT_TOO_LONG]

    def total(column: str) -> float:
        # A server may report neither passes nor FLOPs.
        return sum(row.get(column) or 0 for row in answered)

    tokens = total("tokens")
    if any(row["tokens"] is None for row in answered):  # The server did not count them.
        tokens = math.nan
    seconds = total("seconds")
    flops = total("flops") or math.nan
    first_token_times = [row["first_token_seconds"] for row in answered] or [math.nan]
    latencies = [row["latency_seconds"] for row in answered] or [math.nan]
    return {
        "truncated_rate": sum(row["finish_reason"] == "length" for row in rows) / len(rows),
        "prompts_too_long": len(rows) - len(answered),
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": _ratio(tokens, seconds),
        "tokens_per_forward": _ratio(tokens, total("forward_passes")),
        "flops_per_token": _ratio(flops, tokens),
        "first_token_seconds": float(np.median(first_token_times)),
        "latency_median_seconds": float(np.median(latencies)),
        "latency_p95_seconds": float(np.percentile(latencies, 95)),
    }


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
