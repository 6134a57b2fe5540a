"""What the engine is asked to answer: token ids and resolved options."""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mercury.engine.options import Options
from mercury.errors import MercuryError
from mercury.text.reply_parts import ReplyLayout

if TYPE_CHECKING:
    from llguidance import LLMatcher

GAP = -1  # In a template, this stands for a token that the model must write.


class PromptTooLongError(MercuryError):
    """The prompt leaves no room for a reply in the model's context."""


@dataclass(frozen=True)
class Request:
    """One prompt to answer. `LanguageModel.request` makes it, and the engine never changes it."""

    prompt: Sequence[int]
    options: Options  # as `resolve_options` returns them
    suffix: Sequence[int] = ()  # tokens after the reply, which only a whole-sequence model reads
    end_ids: Sequence[int] = ()  # the tokens that end this reply, given `stop` and `ignore_eos`
    decode: Callable[[Sequence[int]], str] | None = None  # the tokenizer's, if there is one
    grammar: "LLMatcher | None" = None  # if `options.grammar_option` asks for one
    layout: ReplyLayout | None = None  # if the reply may have reasoning or tool calls
    reasoning_end: Sequence[int] = ()  # the tokens of the closing tag, for `max_reasoning_tokens`
    token_text: Callable[[int], str] | None = None  # the tokenizer's, for `logprobs`
    # The reply's tokens with a `GAP` for each to write, if some of them are given.
    template: Sequence[int] = ()
    # For some gaps, by their index in the reply, the only tokens that may fill them.
    choices: Mapping[int, Sequence[int]] = field(default_factory=dict)
    banned: Sequence[int] = ()  # tokens that may not be drawn, such as an end token in a gap
    warning: str | None = None  # what the caller should know of how this will be answered
    scored: Sequence[int] = ()  # a reply that is only read, for its log-probabilities

    @property
    def num_input_tokens(self) -> int:
        """The number of tokens in the prompt and the suffix."""
        return len(self.prompt) + len(self.suffix)

    @property
    def processes_logits(self) -> bool:
        """Whether anything but temperature and top-p comes between the logits and the draw."""
        options = self.options
        filters = options.temperature > 0 and (options.top_k > 0 or options.min_p > 0)
        biases = bool(options.logit_bias or options.min_tokens or self.choices or self.banned)
        return filters or biases or options.has_penalties

    def room(self, context_length: int) -> int:
        """Return how many new tokens fit in the context, and refuse a prompt that leaves none."""
        if self.num_input_tokens >= context_length:
            raise PromptTooLongError(
                f"the prompt is too long: {self.num_input_tokens} tokens leave no room in a"
                f" context of {context_length}"
            )
        return context_length - self.num_input_tokens

    def seed(self) -> np.ndarray:
        """Return the int64 [1] from which all of this request's random numbers are derived.

        The prompt is mixed in. Otherwise one seed would give every prompt of a file the same
        random numbers, and their errors would be correlated.
        """
        seed = self.options.seed
        if seed is None:
            seed = secrets.randbits(64) if self.options.temperature else 0
        digest = hashlib.blake2b(repr((seed, list(self.prompt))).encode(), digest_size=8).digest()
        return np.frombuffer(digest, "<i8")
