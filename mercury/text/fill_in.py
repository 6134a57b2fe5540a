"""Fill in the middle (Bavarian et al., 2022), for models that see only what precedes a token.

The suffix is moved ahead of the gap: marker, prefix, marker, suffix, marker, and then the middle.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mercury.schema import Checked, Index
from mercury.text.tokenizer import Tokenizer

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")


@dataclass(frozen=True)
class FillIn(Checked):
    """The ids that come before each part."""

    prefix: tuple[Index, ...]
    suffix: tuple[Index, ...]
    middle: tuple[Index, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "FillIn":
        """A tokenizer that has no markers spells them out, so the model needs no new rows."""
        names = _STARCODER if None not in map(tokenizer.special_id, _STARCODER) else MARKERS
        ids = [(tokenizer.special_id(name), tokenizer.encode(name)) for name in names]
        return cls(*(tuple(text) if token is None else (token,) for token, text in ids))

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        return [*self.prefix, *prefix, *self.suffix, *suffix, *self.middle]
