"""What kind of model this is: its noise, its streams and its blocks.

An export stores these settings, because decoding must follow what the model was trained on.
"""

from dataclasses import dataclass, field
from typing import Literal

from mercury.diffusion.processes import Absorbing, Process, Uniform, UniformWithPosterior
from mercury.diffusion.schedules import LogLinear, Schedule
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Fraction, Index, NonNegative

NO_LOSS = "objective.score_entropy_weight and objective.next_token_weight are both zero"
_NUM_TEMPERATURE_FEATURES = 4


@dataclass(frozen=True)
class ObjectiveConfig(Checked):
    """Says which streams a model trains, and how the default loss combines them."""

    score_entropy_weight: NonNegative = 1.0
    next_token_weight: NonNegative = 1.0
    # Normalised scores come from a distribution over tokens. Free ones have any scale, as in SEDD.
    # Under uniform noise, that distribution leaves out the position's own token, unless it is the
    # "posterior". Under absorbing noise the two are the same.
    scores: Literal["normalised", "posterior", "free"] = "normalised"
    # If true, each document is one noisy block, which holds the prompt too.
    whole_sequence: bool = False
    # Training draws only times above this. The reported bound covers every time regardless.
    min_time: Fraction = 0.0
    # A masked position learns either its token or the clean stream's distribution for it.
    targets: Literal["tokens", "clean_stream"] = "tokens"
    # These two say what the model is, and so which streams are laid out and which decoders it
    # admits. They hold whatever the loss does. None stands for "if its weight above is not zero".
    denoises: bool | None = None
    predicts_next_token: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trains_noisy_stream or self.trains_clean_stream:
            return
        if self.denoises is None and self.predicts_next_token is None:
            raise MercuryError(NO_LOSS)
        raise MercuryError("one of objective.denoises and objective.predicts_next_token must hold")

    @property
    def trains_noisy_stream(self) -> bool:
        return self.score_entropy_weight > 0 if self.denoises is None else self.denoises

    @property
    def trains_clean_stream(self) -> bool:
        stated = self.predicts_next_token
        return self.next_token_weight > 0 if stated is None else stated


@dataclass(frozen=True)
class DiffusionConfig(Checked):
    """Holds all that training and decoding must agree on, apart from the network's shape."""

    noise: Literal["absorbing", "uniform"] = "absorbing"
    mask_token_id: Index | None = None
    schedule: Schedule = field(default_factory=LogLinear)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    block_size: Count = 16
    # In a block-causal model, such as SDAR or LLaDA2, a clean token too sees its whole block, and
    # blocks are counted from the start of the prompt.
    block_causal: bool = False
    # A block-causal model may instead count its blocks from the end of the prompt, in both
    # directions, as dllm's do. The prompt's first block is then the one that may be short.
    blocks_follow_prompt: bool = False
    # With shifted logits, as in Dream, a noisy token is predicted by the row before it. For the
    # first token of a block, that row is in the clean stream.
    logit_shift: bool = False
    # These are the weights of the learned temperature schedule, which `mercury calibrate` fits.
    temperature_weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        objective = self.objective
        if self.noise == "uniform" and self.mask_token_id is not None:
            raise MercuryError("uniform noise has no mask_token_id")
        if self.noise == "absorbing" and self.denoises and self.mask_token_id is None:
            raise MercuryError("absorbing noise needs a mask_token_id")
        if self.block_causal and (self.predicts_next_token or objective.whole_sequence):
            raise MercuryError(
                "a block-causal model takes neither a next-token loss nor objective.whole_sequence"
            )
        weights = self.temperature_weights
        if weights is not None and len(weights) != _NUM_TEMPERATURE_FEATURES:
            raise MercuryError("temperature_weights must be four numbers")
        if (
            self.logit_shift
            and self.denoises
            and not (objective.whole_sequence or self.block_causal)
        ):
            raise MercuryError(
                "a model with shifted logits needs objective.whole_sequence=true or block attention"
            )
        can_distil = self.can_verify and objective.scores != "free"
        if objective.targets == "clean_stream" and not can_distil:
            raise MercuryError(
                "objective.targets=clean_stream needs objective=block with absorbing noise, and"
                " scores that are not free"
            )

    @property
    def attention(self) -> Literal["causal", "block", "full"]:
        """How the model reads a prompt: causally, block-causally or with full attention."""
        if self.objective.whole_sequence and self.denoises:
            return "full"
        return "block" if self.block_causal else "causal"

    @property
    def clean_block_size(self) -> int:
        """The number of clean tokens that see each other. It is 1 for causal attention."""
        return self.block_size if self.block_causal else 1

    def clean_block_offset(self, prompt_length: int, block_size: int) -> int:
        """Return where a block of clean tokens starts, as a position modulo `block_size`."""
        return prompt_length % block_size if self.blocks_follow_prompt else 0

    def first_block_start(self, prompt_length: int, block_size: int) -> int:
        """Return where a reply's first noisy block starts. It may hold the end of the prompt."""
        if self.block_causal and not self.blocks_follow_prompt:
            return prompt_length - prompt_length % block_size
        return prompt_length

    @property
    def denoises(self) -> bool:
        """Whether the model has a noisy stream, and so can decode by diffusion."""
        return self.objective.trains_noisy_stream

    @property
    def predicts_next_token(self) -> bool:
        """Whether the clean stream predicts, so that the model can decode autoregressively."""
        return self.objective.trains_clean_stream

    @property
    def can_verify(self) -> bool:
        """Whether masked blocks and a causal stream predict the same tokens."""
        has_masked_blocks = self.noise == "absorbing" and not self.objective.whole_sequence
        return has_masked_blocks and self.denoises and self.predicts_next_token

    @property
    def has_clean_stream(self) -> bool:
        """Whether a clean stream is laid out, to predict or as the context of noisy blocks."""
        return self.predicts_next_token or not self.objective.whole_sequence

    def process(self, vocab_size: int) -> Process:
        """Return the noise process.

        An autoregressive model that has no mask token gets `Uniform`, and never draws noise.
        """
        free_scores = self.objective.scores == "free"
        if self.mask_token_id is None:
            kind = UniformWithPosterior if self.objective.scores == "posterior" else Uniform
            return kind(vocab_size, free_scores)
        return Absorbing(vocab_size, free_scores, self.mask_token_id)
