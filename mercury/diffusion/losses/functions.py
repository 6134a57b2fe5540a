"""The functions of the built-in terms, and how any term is handed to the head.

Each function maps logits [n, V] and their `Targets` to losses [n], as a user's function does. A
built-in one also knows its fused kernel, which `head_terms` passes on.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mercury.diffusion.losses.base import Targets
from mercury.diffusion.processes import Process
from mercury.errors import MercuryError
from mercury.kernels.head_loss import HeadTerm
from mercury.model.head import Head

NO_CLEAN_PREDICTION = -1


class BuiltInFunction(ABC):
    """A term's function that has a faster form than being called on each chunk of logits."""

    @abstractmethod
    def __call__(self, logits: Tensor, targets: Targets) -> Tensor: ...

    @abstractmethod
    def head_terms(self, targets: Targets, weight: Tensor) -> list[HeadTerm]:
        """Return the same losses in the head's form. Together they cover `targets` in order."""


@dataclass(frozen=True)
class ScoreEntropy(BuiltInFunction):
    """The score entropy of each target, before the weight d sigma / dt."""

    process: Process

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        return self.process.score_entropy(logits, targets.input_token, targets.token, targets.sigma)

    def head_terms(self, targets: Targets, weight: Tensor) -> list[HeadTerm]:
        process = self.process
        inputs = targets.input_token, targets.token, targets.sigma
        return [HeadTerm(process.score_entropy, weight, inputs, process.fused_entropy, process)]


@dataclass(frozen=True)
class CrossEntropy(BuiltInFunction):
    """The negative log-probability of each target, among the tokens that `head` does not ban."""

    head: Head
    temperature: float = 1.0

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        return self._loss(logits, targets.token)

    def head_terms(self, targets: Targets, weight: Tensor) -> list[HeadTerm]:
        fused = self._fused_loss if self.temperature == 1 else None
        return [HeadTerm(self._loss, weight, (targets.token,), fused)]

    def _loss(self, logits: Tensor, tokens: Tensor) -> Tensor:
        temperature = None if self.temperature == 1 else self.temperature
        return -self.head.token_log_probs(logits, tokens, temperature)

    def _fused_loss(self, logits: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        from mercury.kernels.score_entropy import masked_entropy  # This imports Triton.

        return masked_entropy(logits, weight, tokens, self.head.banned_token, False)


@dataclass(frozen=True)
class CleanStreamDivergence(BuiltInFunction):
    """Score entropy with the clean stream's distribution in place of the right token:

        KL(softmax(the clean stream's logits) || softmax(logits)) / (e^sigma - 1).

    The filler after an end token has no clean copy, so it keeps plain score entropy.
    """

    score_entropy: ScoreEntropy
    head: Head
    clean_hidden: Tensor  # [clean targets, width], with no gradient
    clean_index: Tensor  # [B, T]: each noisy target's row of `clean_hidden`, or NO_CLEAN_PREDICTION

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        rows = self.clean_index.take(targets._index)
        divergence = self._divergence(logits, self.clean_hidden[rows], targets.sigma)
        return torch.where(
            rows != NO_CLEAN_PREDICTION, divergence, self.score_entropy(logits, targets)
        )

    def head_terms(self, targets: Targets, weight: Tensor) -> list[HeadTerm]:
        """Split `targets` in two. `Objective` puts those with a clean prediction before filler."""
        rows = self.clean_index.take(targets._index)
        count = int((rows != NO_CLEAN_PREDICTION).sum())
        inputs = self.clean_hidden[rows[:count]], targets.sigma[:count]
        filler = Targets(**{name: values[count:] for name, values in vars(targets).items()})
        return [
            HeadTerm(self._divergence, weight[:count], inputs),
            *self.score_entropy.head_terms(filler, weight[count:]),
        ]

    def _divergence(self, logits: Tensor, clean_hidden: Tensor, sigma: Tensor) -> Tensor:
        with torch.no_grad():
            clean = self.head.logits(clean_hidden).to(logits.dtype).softmax(1)
        cross_entropy = self.head.without_banned(logits).logsumexp(1) - (clean * logits).sum(1)
        return (cross_entropy - torch.special.entr(clean).sum(1)) / sigma.expm1()


def head_terms(
    name: str,
    function: Callable[[Tensor, Targets], Tensor],
    targets: Targets,
    weight: Tensor,
    head: Head,
) -> list[HeadTerm]:
    """Return the term called `name` in the form that `Head.loss` takes."""
    if isinstance(function, BuiltInFunction):
        return function.head_terms(targets, weight)
    fields = [field.name for field in dataclasses.fields(Targets)]

    def loss(logits: Tensor, *columns: Tensor) -> Tensor:
        chunk = Targets(**dict(zip(fields, columns, strict=True)))
        losses = function(head.without_banned(logits), chunk)
        if not isinstance(losses, Tensor) or losses.shape != (len(logits),):
            raise MercuryError(
                f"the function of the term '{name}' must return one loss for each row of its logits"
            )
        return losses

    return [HeadTerm(loss, weight, tuple(getattr(targets, field) for field in fields))]
