"""Fill in the middle (Bavarian et al., 2022), for models that see only what precedes a token.

The text after the gap is moved ahead of it, so that the model has read both sides when it writes:

    <|fim_prefix|> prefix <|fim_suffix|> suffix <|fim_middle|> middle
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mercury.schema import Checked, Index
from mercury.text.tokenizer import Tokenizer

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_STARCODER_MARKERS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")


@dataclass(frozen=True)
class FillIn(Checked):
    """The token ids of the marker that comes before each of the three parts.

    Its repr is part of `Packer.fingerprint`, so the names of the class and its fields must stay.
    """

    prefix: tuple[Index, ...]
    suffix: tuple[Index, ...]
    middle: tuple[Index, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "FillIn":
        """Return the markers in this tokenizer's ids, preferring StarCoder's if it has them all."""
        if all(tokenizer.special_id(marker) is not None for marker in _STARCODER_MARKERS):
            markers = _STARCODER_MARKERS
        else:
            markers = MARKERS
        prefix, suffix, middle = (_marker_ids(tokenizer, marker) for marker in markers)
        return cls(prefix, suffix, middle)

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        """Return the ids after which a model writes what lies between `prefix` and `suffix`."""
        return [*self.prefix, *prefix, *self.suffix, *suffix, *self.middle]


def _marker_ids(tokenizer: Tokenizer, marker: str) -> tuple[int, ...]:
    """Spell out a marker that the tokenizer lacks, so that the model needs no new embeddings."""
    token = tokenizer.special_id(marker)
    return tuple(tokenizer.encode(marker)) if token is None else (token,)
