"""A `Loss` decides what training minimises, in four steps that a subclass may each override.

For one batch, `mercury.diffusion.objective` computes

    sum over terms of  coefficient * sum over the term's targets of  weight * function(logits)

and the trainer divides that by the number of tokens to be learnt in the step, masked or not. A
stream's `Targets` are only the positions that it scores under this draw of noise, filler included.
Shapes: a batch has B rows of length T, a stream has N targets, and V is the vocabulary's size.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mercury.diffusion.schedules import Schedule
from mercury.registry import Registered, Registry, register_class
from mercury.schema import build_named

# These name the default terms, in the logs too.
SCORE_ENTROPY = "score_entropy"
NEXT_TOKEN = "next_token"


@dataclass(frozen=True, kw_only=True, eq=False)
class Noise:
    """One draw of noise for a batch. Every tensor is [B, T], and real numbers are float64.

    Training reads `is_hit`, `sigma` and `weight`, which `dataclasses.replace` can change. The other
    fields are there to choose them by.
    """

    is_hit: Tensor  # whether the token is masked, or under uniform noise replaced
    sigma: Tensor  # the noise level, at which a token is hit with probability 1 - exp(-sigma)
    weight: Tensor  # the factor on the position's score entropy, which is about d sigma / dt

    time: Tensor  # the time t that was drawn for the position's block
    uniform: Tensor  # a random number in [0, 1), from the row's seed
    can_be_hit: Tensor  # false for the clean stream, prompts and padding, which are never hit
    position: Tensor  # within the document
    block_start: Tensor  # the first position of the block
    _schedule: Schedule

    def at_time(self, time: Tensor) -> "Noise":
        """Return the noise that the schedule gives at `time` [B, T], from the same `uniform`.

        Its weight is d sigma / dt, without the default noise's factor 1 - `objective.min_time`.
        """
        sigma = self._schedule.sigma(time)
        return dataclasses.replace(
            self,
            is_hit=self.can_be_hit & (self.uniform < -torch.expm1(-sigma)),
            sigma=sigma,
            weight=self._schedule.rate(time),
            time=time,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Targets:
    """The tokens that one stream must predict in a batch. Every tensor is [N].

    For the noisy stream these are the masked tokens, or under uniform noise all that could be hit.
    """

    token: Tensor  # the right token
    input_token: Tensor  # what the model read: the noisy token, or in the clean stream the previous
    position: Tensor  # of `input_token`, within its document
    block_start: Tensor  # the first position of that token's block
    sigma: Tensor  # the noise level, which is zero in the clean stream
    _index: Tensor  # into the flattened batch


@dataclass(frozen=True, eq=False)
class Term:
    """One part of the loss: `coefficient * (weight * function(logits, targets)).sum()`.

    `function` is called on a chunk of the targets at a time. It takes their logits [n, V] and their
    `Targets`, and returns a loss for each, [n]. The mask token's logit is so low that it has no
    probability. The logs show the term under its name, with `weight` and without `coefficient`.
    """

    targets: Targets
    function: Callable[[Tensor, Targets], Tensor]
    weight: Tensor | float = 1.0  # [N], or one number for all the targets
    coefficient: float = 1.0


LOSSES = Registry[type["Loss"]]("loss")


class Loss(Registered):
    """The base of a training loss, which `loss=NAME` chooses.

    Each method gets what the default loss would use, and returns what to use in its place. A loss
    acts in training alone: validation's bound and the exported model do not depend on it.
    """

    registry = LOSSES

    def choose_noise(self, noise: Noise) -> list[Noise]:
        """Return the draws of noise to train the batch under. The loss is the mean over them."""
        return [noise]

    def weigh(self, targets: Targets) -> Tensor | float:
        """Return a factor [N] on the weight of each of the noisy stream's targets."""
        return 1.0

    def terms(self, noisy: Term, clean: Term) -> dict[str, Term]:
        """Return the terms to add up, by the names that the logs give them.

        `noisy` is score entropy, with `weigh` applied, and `clean` is the next-token loss. A stream
        that the model does not train has no targets.
        """
        return {SCORE_ENTROPY: noisy, NEXT_TOKEN: clean}

    def metrics(self, terms: Mapping[str, Term], losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return more values to log, by name. The logs show the mean of each over a whole step.

        `losses` holds what each term's function returned, [N]. A tensor that is returned may have
        any length, or be empty, but the names must be the same for every batch.
        """
        return {}


@register_class
@dataclass(frozen=True)
class DefaultLoss(Loss):
    """Score entropy on the noisy stream and cross-entropy on the clean one, as `objective` says."""

    name = "default"


def loss_from_dict(values: Mapping[str, Any]) -> Loss:
    """Make the loss that `values["name"]` names, with the other values as its options."""
    return build_named("loss", LOSSES, {"name": DefaultLoss.name, **values})


def loss_to_dict(loss: Loss) -> dict[str, Any]:
    return {"name": loss.name, **dataclasses.asdict(loss)}  # type: ignore[call-overload]
