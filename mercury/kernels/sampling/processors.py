"""What may come between the logits and the draw, besides temperature and top-p.

The order is that of transformers: the bias, the penalties, temperature, top-k, top-p and min-p.
These need the stored logits, so a request that uses any of them does without the fused step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mercury.kernels.sampling.contract import MIN_TEMPERATURE, Draw, SamplingParams
from mercury.kernels.sampling.dense import sample_logits


class LogitProcessors(NamedTuple):
    """How to process each of N rows of logits. A row changes only C of its tokens' logits."""

    tokens: Tensor  # [N, C]; a token that repeats has the same values each time
    bias: Tensor  # [N, C], which is added first
    divisor: Tensor  # [N, C]; it divides a positive logit, and multiplies a negative one
    penalty: Tensor  # [N, C], which is subtracted last
    top_k: Tensor  # [N]; 0 is off
    min_p: Tensor  # [N]
    # These are known on the host, so that nothing waits for the device.
    max_top_k: int
    has_min_p: bool

    def rows(self, rows: slice | list[int]) -> "LogitProcessors":
        tensors = {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}
        of_rows: dict[str, Any] = {name: tensor[rows] for name, tensor in tensors.items()}
        return self._replace(**of_rows)

    def adjusted(self, logits: Tensor) -> Tensor:
        """Return a copy of `logits` [N, V] with the bias and the penalties."""
        changed = logits.gather(1, self.tokens) + self.bias
        changed = torch.where(changed > 0, changed / self.divisor, changed * self.divisor)
        return logits.scatter(1, self.tokens, (changed - self.penalty).to(logits.dtype))

    def draw(self, logits: Tensor, params: SamplingParams) -> Draw:
        """Draw from `logits` [N, V]. The statistics have the penalties, and none of the filters."""
        logits = self.adjusted(logits.float())
        if not (self.max_top_k or self.has_min_p):
            return sample_logits(logits, params)
        greedy = params._replace(temperature=torch.zeros_like(params.temperature))
        statistics = sample_logits(logits.clone(), greedy)
        if params.banned is not None:
            logits[:, params.banned] = -torch.inf
        if self.max_top_k:
            self._keep_top_k(logits)
        if self.has_min_p:
            params = self._keep_above_min_p(logits, params)
        return statistics._replace(token=sample_logits(logits, params).token)

    def _keep_top_k(self, logits: Tensor) -> None:
        count = min(self.max_top_k, logits.shape[1])
        top_k = self.top_k[:, None]
        lowest_kept = logits.topk(count).values.gather(1, top_k.clamp(1, count) - 1)
        logits.masked_fill_((logits < lowest_kept) & (top_k > 0), -torch.inf)

    def _keep_above_min_p(self, logits: Tensor, params: SamplingParams) -> SamplingParams:
        """Filter `logits` in place, and return the parameters under which top-p seems to be first.

        Both filters keep the likeliest tokens. So top-p of the whole distribution is top-p of what
        min-p keeps, with the mass divided by the share that was kept.
        """
        temperature = params.temperature.clamp(min=MIN_TEMPERATURE)[:, None]
        weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp_()
        is_dropped = weights < self.min_p[:, None]
        logits.masked_fill_(is_dropped, -torch.inf)
        total = weights.sum(1)
        kept_share = weights.masked_fill_(is_dropped, 0).sum(1) / total
        return params._replace(top_p=(params.top_p / kept_share).clamp(max=1))
