"""What the engine is asked to answer: token ids and resolved options."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mercury.engine.options import Options
from mercury.errors import MercuryError

if TYPE_CHECKING:
    from llguidance import LLMatcher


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
    grammar: "LLMatcher | None" = None  # compiled from `options.response_format`

    @property
    def given(self) -> int:
        """The number of tokens in the prompt and the suffix."""
        return len(self.prompt) + len(self.suffix)

    def room(self, context_length: int) -> int:
        """Return how many new tokens fit in the context, and refuse a prompt that leaves none."""
        if self.given >= context_length:
            raise PromptTooLongError(
                f"the prompt is too long: {self.given} tokens leave no room in a context of"
                f" {context_length}"
            )
        return context_length - self.given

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
