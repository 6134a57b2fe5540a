"""What a model was trained to undo, and on which streams. Decoding must follow the same."""

from dataclasses import dataclass, field
from typing import Literal

from mercury.diffusion.processes import Absorbing, Process, Uniform
from mercury.diffusion.schedules import LogLinear, Schedule
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Fraction, Index, NonNegative


@dataclass(frozen=True)
class ObjectiveConfig(Checked):
    score_entropy_weight: NonNegative = 1.0
    next_token_weight: NonNegative = 1.0
    scores: Literal["normalised", "free"] = "normalised"
    whole_sequence: bool = False  # one noisy block per document, which holds the prompt too
    min_time: Fraction = 0.0  # train on t above this only; the reported bound covers every t
    # What a masked slot learns: its token, or the clean stream's distribution for it.
    targets: Literal["tokens", "clean_stream"] = "tokens"
    # What the model is, and so which streams are laid out and which samplers it admits. None is
    # true for a weight above zero. A loss that does not use these weights can say it outright.
    denoises: bool | None = None
    predicts_next_token: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.score_entropy_weight or self.next_token_weight):
            raise MercuryError(
                "objective.score_entropy_weight and objective.next_token_weight are both zero"
            )


@dataclass(frozen=True)
class DiffusionConfig(Checked):
    noise: Literal["absorbing", "uniform"] = "absorbing"
    mask_token_id: Index | None = None
    schedule: Schedule = field(default_factory=LogLinear)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    block_size: Count = 16
    # Block-causal, as SDAR and LLaDA2: clean tokens too see their whole block, and blocks are
    # counted from the start of the prompt.
    block_causal: bool = False
    logit_shift: bool = False  # as Dream: a noisy token is predicted by the row before its own
    temperature_weights: tuple[float, ...] | None = None  # of the learned temperature schedule

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise == "uniform" and self.mask_token_id is not None:
            raise MercuryError("uniform noise has no mask_token_id")
        if self.noise == "absorbing" and self.denoises and self.mask_token_id is None:
            raise MercuryError("absorbing noise needs a mask_token_id")
        if self.block_causal and (self.predicts_next_token or self.objective.whole_sequence):
            raise MercuryError(
                "a block-causal model takes neither a next-token loss nor objective.whole_sequence"
            )
        if self.temperature_weights is not None and len(self.temperature_weights) != 4:
            raise MercuryError("temperature_weights must be four numbers")
        objective = self.objective
        if self.logit_shift and self.denoises and not objective.whole_sequence:
            raise MercuryError("a model with shifted logits needs objective.whole_sequence=true")
        if objective.targets != "tokens" and not (self.can_verify and objective.scores != "free"):
            raise MercuryError(
                "objective.targets=clean_stream needs objective=block with absorbing noise"
            )

    @property
    def clean_block_size(self) -> int:
        return self.block_size if self.block_causal else 1

    @property
    def denoises(self) -> bool:
        stated = self.objective.denoises
        return self.objective.score_entropy_weight > 0 if stated is None else stated

    @property
    def predicts_next_token(self) -> bool:
        stated = self.objective.predicts_next_token
        return self.objective.next_token_weight > 0 if stated is None else stated

    @property
    def can_verify(self) -> bool:
        """Whether masked blocks and a causal stream predict the same tokens."""
        masked_blocks = self.noise == "absorbing" and not self.objective.whole_sequence
        return masked_blocks and self.denoises and self.predicts_next_token

    @property
    def has_clean_stream(self) -> bool:
        return self.predicts_next_token or not self.objective.whole_sequence

    def process(self, vocab_size: int) -> Process:
        free = self.objective.scores == "free"
        if self.mask_token_id is None:
            return Uniform(vocab_size, free)
        return Absorbing(vocab_size, free, self.mask_token_id)
