"""Decode a growing reply, at a cost for each new token that does not grow with the reply."""

from collections.abc import Callable, Sequence

import numpy as np


class Detokenizer:
    """Keeps the text of the tokens that it has seen, and decodes only those that are new.

    A token's text may depend on the one before it, as its leading space does under SentencePiece.
    So new tokens are decoded after the last ones that gave any text.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self.decode = decode
        self._text = ""
        self._end = 0  # `_text` is that of the tokens before this index.
        self._context_start = 0

    def text_of(self, ids: np.ndarray | list[int]) -> str:
        """Return `decode(ids)`. `ids` must start with those of the previous call."""
        if len(ids) == self._end:
            return self._text
        recent = np.asarray(ids[self._context_start :]).tolist()
        context = self.decode(recent[: self._end - self._context_start])
        new_text = self.decode(recent)[len(context) :]
        text = self._text + new_text
        # A U+FFFD at the end may be a character whose last bytes are still to come.
        if new_text and not new_text.endswith("\ufffd"):
            self._text, self._context_start, self._end = text, self._end, len(ids)
        return text
