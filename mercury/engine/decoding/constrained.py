"""Hold a reply to a grammar, under any decoding rule.

A grammar reads from left to right, so a pass settles only slots that have no gap before them. It
can still settle many: the rule's run of tokens for as long as they are legal, the share that keeps
the block within its passes, and whatever the grammar forces. An illegal token is drawn again from
the legal ones, which at top_p=1 is the same as masking first.
"""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mercury.engine.decoding.rules import Prediction
from mercury.kernels.sampling import SamplingParams, sample_logits
from mercury.kernels.sampling.contract import split_seed
from mercury.text.grammar import FormatError, complaint

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Guide:
    def __init__(self, start: "LLMatcher", end_ids: Collection[int]) -> None:
        self._matcher, self._end_ids = start.deep_copy(), list(end_ids)

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    def walk(
        self, tokens: np.ndarray, settled: np.ndarray, least: int | None, prediction: Prediction
    ) -> list[int]:
        """The tokens that the first of these slots get.

        `least` are settled in any case. None is for a rule whose later predictions depend on its
        earlier tokens: nothing is then taken beyond what it settled, or after a change.
        """
        logits = functools.cache(prediction.logits)
        matcher, taken, unchanged = self._matcher, list[int](), True
        for slot, token in enumerate(tokens.tolist()):
            sure = unchanged and settled[slot]
            if not sure and (least is None or (slot >= least and not matcher.compute_ff_tokens())):
                break
            if not (settled[slot] and self._allows(token)):
                token, unchanged = self._draw(logits, slot, prediction.settings), False
            taken.append(token)
            if token in self._end_ids:
                break
            matcher.consume_token(token)
            if matcher.is_stopped():
                break
        self._check()
        return taken

    def _allows(self, token: int) -> bool:
        if token in self._end_ids:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def _draw(self, logits: Callable[[], Tensor], slot: int, settings: SamplingParams) -> int:
        row = logits()[slot : slot + 1]
        legal = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: row.shape[1]] > 0
        self._check()
        legal[self._end_ids] = self._matcher.is_accepting()
        if settings.banned is not None:
            legal[settings.banned] = False
        if not legal.any():
            raise FormatError("response_format failed: the model has no token that may follow")
        temperature, top_p, seed = (values[slot : slot + 1] for values in settings[:3])
        fresh = torch.from_numpy(split_seed(seed.cpu().numpy(), 2**34)).to(seed.device)
        masked = row.masked_fill(~torch.from_numpy(legal).to(row.device), -torch.inf)
        return int(sample_logits(masked, SamplingParams(temperature, top_p, fresh)).token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise FormatError(f"response_format failed: {complaint(self._matcher)}")
