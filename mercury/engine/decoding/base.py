"""What a decoder is, and what passes between it and the engine.

A decoder is the policy of one sequence. Before each forward pass it returns a `Plan`: the tokens
that the model reads, and queries for the positions to predict. After the pass it is given a
`Result` for each query, and writes to the sequence what it accepts.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.processes import Process
from mercury.engine import random_streams
from mercury.engine.decoding.rules import Prediction, Rule, draw_everywhere
from mercury.engine.drafting.state import DraftingState
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.options import BUILT_IN_OPTIONS, ENTROPY_BOUND_OPTIONS
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.devices import on_device
from mercury.registry import Registered, Registry
from mercury.schema import options_of

SAMPLERS = Registry[type["Sampler"]]("sampler")

# Under `revision`, drafting gets half of a block's passes, but at least this many. With fewer, a
# hastier draft loses more than its review wins back.
MIN_DRAFTING_PASSES = 4


class NonFiniteLogitsError(MercuryError):
    """A pass gave a sequence logits from which nothing can be drawn or scored."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite; try a wider dtype")


@dataclasses.dataclass(eq=False, slots=True)
class Query:
    """N positions of one sequence that a pass must predict, and how to draw their tokens."""

    sequence: Sequence
    positions: np.ndarray  # [N], rising unless they belong to a tree
    # [N]: the position whose hidden state predicts each. That is the position itself in the noisy
    # stream, and the one before it in the clean stream or under a logit shift.
    predicted_from: np.ndarray
    seeds: np.ndarray  # [N], from `random_streams`
    temperature: float
    rule: Rule = draw_everywhere  # the engine applies it at once to all queries that share it
    # The fields below are passed on to the rule, in its `Draft`.
    threshold: float = 0.0
    passes_left: int = 1
    ancestral: bool = False  # whether the rule needs a step of the noise schedule
    # For a draft, the drafted tokens that each position's prediction takes to follow the committed.
    paths: list[tuple[int, ...]] | None = None
    # What the temperature schedule read, if there is one, for `mercury calibrate`.
    temperature_features: tuple[float, ...] | None = None
    # The fields below serve `Result.posterior`. The engine sets the noise level of the pass.
    posterior_temperature: float = 1.0
    sigma: float = 0.0
    cached_posterior: Tensor | None = None


class Plan(NamedTuple):
    """What a decoder asks of the next forward pass."""

    input: PassInput
    queries: list[Query]  # at least one; their results are given to `update` in this order


class Result(NamedTuple):
    """What a pass and the rule made of one query. Each array is [N]."""

    query: Query
    tokens: np.ndarray  # what each position holds next
    unmasked: np.ndarray  # true where that token is no longer noise
    confidence: np.ndarray  # the greatest probability, before temperature and top-p
    batch_prediction: Prediction  # of all queries that share the rule
    rows: slice  # this query's, among those

    @property
    def positions(self) -> np.ndarray:
        return self.query.positions

    def prediction(self) -> Prediction:
        return self.batch_prediction.rows(self.rows)

    def logits(self) -> Tensor:
        """Return [N, vocabulary] in float32. This costs a further product with the head."""
        return self.prediction().logits()

    def posterior(self, process: Process) -> Tensor:
        """Return [N, vocabulary]: the logits of the clean tokens, given the noisy ones.

        The first call must come before this pass's tokens are written to the sequence.
        """
        query = self.query
        if query.cached_posterior is None:
            logits = self.logits()
            noisy = on_device(query.sequence.tokens[query.positions], logits.device)
            sigma = logits.new_full((len(logits),), query.sigma, dtype=torch.float64)
            posterior = process.posterior_logits(logits, noisy, sigma).float()
            query.cached_posterior = posterior / query.posterior_temperature
        return query.cached_posterior


class DecodingSetup(NamedTuple):
    """What a decoder needs to know of the engine that runs it."""

    model: ModelConfig
    diffusion: DiffusionConfig
    quantises_cache: bool  # whether a page of the KV cache is quantised once it is full
    drafting: DraftingState


class Sampler(Registered):
    """What the option `sampler` names: a `Decoder`, or a `Drafter` for speculative decoding.

    A subclass is a dataclass whose fields are its options. Every request gets a new instance,
    which may keep state in further attributes, so the dataclass is not frozen.
    """

    registry = SAMPLERS

    # Its replies are exactly those of autoregressive decoding.
    matches_autoregressive: ClassVar[bool] = False
    uses_noisy_stream: ClassVar[bool] = True
    # It simulates the reverse process, in equal steps of time.
    ancestral: ClassVar[bool] = False
    # Under uniform noise, it puts new noise in place of the tokens that it does not accept.
    renoises: ClassVar[bool] = False
    uses_threshold: ClassVar[bool] = False
    follows_grammar: ClassVar[bool] = False
    takes_template: ClassVar[bool] = False
    # `revision` is refused unless `refinement_steps` is above this.
    min_passes_before_review: ClassVar[int] = MIN_DRAFTING_PASSES

    @classmethod
    def check_model(cls, diffusion: DiffusionConfig) -> None:
        """Raise a `MercuryError` if this sampler cannot decode a model that was trained so."""
        if cls.matches_autoregressive and not diffusion.predicts_next_token:
            raise MercuryError(f"sampler={cls.name} needs a model trained with the next-token loss")
        if not cls.uses_noisy_stream:
            return
        if not diffusion.denoises:
            raise MercuryError(
                f"sampler={cls.name} needs a model trained with score entropy; use"
                " sampler=autoregressive, or train one from this with experiment=convert"
            )
        if diffusion.noise == "uniform" and not (cls.ancestral or cls.renoises):
            raise MercuryError(
                f"sampler={cls.name} unmasks tokens, and uniform noise has no mask;"
                " use euler or analytic, or entropy_bound"
            )
        if diffusion.objective.whole_sequence and not cls.decodes_whole_sequences():
            raise MercuryError(f"sampler={cls.name} needs a model trained on blocks")

    @classmethod
    def decodes_whole_sequences(cls) -> bool:
        """Return whether it can plan passes for a model that was trained with full attention."""
        return False

    @classmethod
    def can_be_revised(cls) -> bool:
        """Return whether the options that change a block's passes, such as `revision`, apply."""
        return False

    @classmethod
    def ignored_options(cls) -> set[str]:
        """Return the built-in options that have no effect under this sampler."""
        ignored = {"draft_tokens", "draft_lookup", *ENTROPY_BOUND_OPTIONS}
        if not cls.uses_threshold:
            ignored.add("threshold")
        if cls.matches_autoregressive:
            ignored |= {"refinement_steps", "revision", "temperature_schedule"}
        return ignored

    @classmethod
    def add_to_registry(cls) -> None:
        if vars(cls)["__dataclass_params__"].frozen:
            raise MercuryError(f"{cls.__name__} keeps state, so it needs @dataclass without frozen")
        taken = [name for name in options_of(cls) if name in BUILT_IN_OPTIONS]
        if taken:
            raise MercuryError(f"{cls.__name__}.{taken[0]} has the name of a built-in option")
        super().add_to_registry()

    @abc.abstractmethod
    def decoder(self) -> "Decoder":
        """Return the decoder that the engine runs for this sampler's request."""

    def start(self, sequence: Sequence) -> None:
        """Set up any state of your own. This is called once, before the first pass."""


class Decoder(Sampler):
    """Decides, for one sequence, what each forward pass reads and what becomes of its output."""

    setup: DecodingSetup

    def decoder(self) -> "Decoder":
        return self

    def new_sequence(self, request: Request, setup: DecodingSetup) -> Sequence:
        """Return the sequence of `request`, and get ready to decode it."""
        self.setup = setup
        room = request.room(setup.model.context_length)
        max_new_tokens = min(request.options.max_tokens, room)
        canvas_length = min(self._canvas_length(request, max_new_tokens), room)
        process = setup.diffusion.process(setup.model.vocab_size)
        sequence = Sequence(request, max_new_tokens, canvas_length, process)
        self._initialise(sequence)
        self.start(sequence)
        return sequence

    @abc.abstractmethod
    def plan(self, sequence: Sequence) -> Plan:
        """Return what the next pass must do.

        It must change nothing, since the scheduler asks again if the cache has no room.
        """

    @abc.abstractmethod
    def update(self, sequence: Sequence, result: Result) -> None:
        """Take the result of one query: write tokens to `sequence`, and commit the final ones."""

    def query(
        self,
        sequence: Sequence,
        positions: np.ndarray,
        from_clean_stream: bool = False,
        pass_index: int = 0,
    ) -> Query:
        """Return a query that draws a token at each of `positions`, with the request's options.

        Each `pass_index` gives a position other random numbers. Autoregressive decoding uses 0.
        """
        is_shifted = from_clean_stream or self.setup.diffusion.logit_shift
        predicted_from = positions - 1 if is_shifted else positions
        seeds = random_streams.pass_seeds(sequence.seeds[positions], pass_index)
        return Query(sequence, positions, predicted_from, seeds, sequence.options.temperature)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        """Return a bound on the tokens that a pass writes after the prompt's, for `kv_budget`."""
        return len(sequence.tokens)

    def _canvas_length(self, request: Request, max_new_tokens: int) -> int:
        """Round the reply up to whole blocks, so a lower `max_tokens` gives a prefix of it."""
        block_size = request.options.block_size or max_new_tokens
        length = len(request.prompt)
        in_first_block = length - self.setup.diffusion.first_block_start(length, block_size)
        return max_new_tokens + -(in_first_block + max_new_tokens) % block_size

    def _initialise(self, sequence: Sequence) -> None:
        """Set up a built-in decoder's state. It runs before `start`, which needs no `super()`."""
