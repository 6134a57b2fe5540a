"""What the engine is asked: token ids and resolved options."""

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
    pass


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    options: Options  # from `resolve_options`
    suffix: Sequence[int] = ()
    end_ids: Sequence[int] = ()
    decode: Callable[[Sequence[int]], str] | None = None  # needed for stop strings
    grammar: "LLMatcher | None" = None  # of `options.response_format`

    @property
    def given(self) -> int:
        """How many tokens it brings."""
        return len(self.prompt) + len(self.suffix)

    def room(self, context: int) -> int:
        """How many new tokens fit in `context`: at least one, or it is an error."""
        if (taken := self.given) >= context:
            raise PromptTooLongError(
                f"the prompt is too long: {taken} tokens leave no room in a context of {context}"
            )
        return context - taken

    def seed(self) -> np.ndarray:
        """The prompt is mixed in, or one seed would give every prompt of a file the same luck."""
        seed = self.options.seed
        if seed is None:
            seed = secrets.randbits(64) if self.options.temperature else 0
        digest = hashlib.blake2b(repr((seed, list(self.prompt))).encode(), digest_size=8).digest()
        return np.frombuffer(digest, "<i8")
