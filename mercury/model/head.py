"""The output head. Nothing else multiplies hidden states by the vocabulary's matrix."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels.head_loss import HeadTerm, head_loss
from mercury.kernels.matmul import dense, linear, lookup
from mercury.kernels.sampling import Draw, SamplingParams, sample_logits, sample_tokens

# A bias is stored as one more column of the matrix, which meets a hidden value of 1, so no kernel
# needs to know of it. Columns of zeros after it keep the rows aligned for a GPU.
BIAS_COLUMNS = 8

# Where a gradient is taken, a banned token gets this logit. Its probability is exactly zero, as
# with -inf, but a loss such as sum(p * log p) stays finite.
_BANNED_LOGIT = -1e9


@dataclasses.dataclass(frozen=True)
class Head:
    """Turns hidden states into logits, sampled tokens or a loss.

        logits = soft_cap * tanh((hidden @ weight.T + bias) / soft_cap)

    It is a view of the model's tensors and has no parameters of its own. The logits of all rows
    would be the largest tensor of a pass, so `loss` makes a chunk of them at a time. `sample` does
    the same or never stores them, except under a soft cap or on a GPU without the fused kernel.
    """

    weight: Tensor  # [vocabulary, width], in floating point or int8, with any BIAS_COLUMNS
    scale: Tensor | None = None  # [vocabulary], for an int8 weight
    has_bias: bool = False
    soft_cap: float | None = None
    banned_token: int | None = None  # never predicted, as the mask must not be

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0]

    def banning(self, token: int | None) -> "Head":
        """Return the same head, which gives `token` no probability."""
        return dataclasses.replace(self, banned_token=token)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [..., vocabulary] for `hidden` [..., width]. A banned token's logit is -inf."""
        logits = self._capped(linear(self._with_bias_input(hidden), self.weight, self.scale))
        if self.banned_token is not None:
            logits[..., self.banned_token] = -torch.inf
        return logits

    def token_logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return [N] in float32: for each row of `hidden` [N, width], its logit of `tokens` [N]."""
        rows = lookup(self.weight, self.scale, tokens, torch.float32).float()
        return self._capped((self._with_bias_input(hidden).float() * rows).sum(1))

    def without_banned(self, logits: Tensor) -> Tensor:
        """Return `logits` [..., vocabulary] in at least float32, without the banned token."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.banned_token is None:
            return logits
        banned = torch.tensor([self.banned_token], device=logits.device)
        return logits.index_fill(-1, banned, _BANNED_LOGIT)

    def token_log_probs(
        self, logits: Tensor, tokens: Tensor, temperature: Tensor | float | None = None
    ) -> Tensor:
        """Return [N]: the log-probability of each of `tokens` [N] under `logits` [N, vocabulary].

        The banned token is left out of the softmax. `temperature` is a number or [N, 1].
        """
        logits = self.without_banned(logits)
        if temperature is not None:
            logits = logits / temperature
        return -F.cross_entropy(logits, tokens, reduction="none")

    def sample(self, hidden: Tensor, params: SamplingParams) -> Draw:
        """Draw a token for each row of `hidden` [N, width]."""
        if params.banned != self.banned_token:
            params = params._replace(banned=self.banned_token)
        if self.soft_cap is not None:  # The fused step has no cap.
            return sample_logits(self.logits(hidden), params)
        return sample_tokens(self._with_bias_input(hidden), self.weight, params, self.scale)

    def loss(self, hidden: Tensor, terms: Sequence[HeadTerm]) -> tuple[Tensor, list[Tensor]]:
        """Return the weighted sum of `terms`, which has a gradient, and each term's losses.

        The rows of `hidden` [N, width] belong to the terms in turn. A term's logits still include
        the mask token's. A fused kernel skips it, and any other term must call `without_banned` or
        `token_log_probs`.
        """
        # In training this is the weight itself. It is a copy only where no gradient is wanted.
        matrix = dense(self.weight, self.scale, hidden.dtype)
        if hidden.dtype == torch.float32:
            matrix = matrix.float()
        if self.soft_cap is not None:  # The fused losses have no cap.
            terms = [
                HeadTerm(functools.partial(self._capped_loss, term.loss), term.weight, term.inputs)
                for term in terms
            ]
        return head_loss(self._with_bias_input(hidden), matrix, terms)

    def _capped_loss(self, loss: Callable[..., Tensor], logits: Tensor, *inputs: Tensor) -> Tensor:
        return loss(self._capped(logits), *inputs)

    def _capped(self, logits: Tensor) -> Tensor:
        if self.soft_cap is None:
            return logits
        return self.soft_cap * torch.tanh(logits / self.soft_cap)

    def _with_bias_input(self, hidden: Tensor) -> Tensor:
        if not self.has_bias:
            return hidden
        return F.pad(F.pad(hidden, (0, 1), value=1), (0, BIAS_COLUMNS - 1))
