"""From text, chats or token ids to the ids that a model reads."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.errors import MercuryError, first_line
from mercury.text.tokenizer import Message, Tokenizer, check_messages

Prompt = str | Sequence[Message] | Sequence[int]


class Encoder(NamedTuple):
    config: CheckpointConfig
    tokenizer: Tokenizer | None

    def prompt(self, prompt: Any, plain: bool = False) -> list[int]:
        """A `plain` text is continued, even by a model that would take it for a user's turn."""
        if isinstance(prompt, str):
            if self.config.chat and not plain:
                return self.text().encode_chat([{"role": "user", "content": prompt}])
            ids = self.text().encode(prompt)
            return [self.text().start_id] * (self.config.start_token or not ids) + ids
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.text().encode_chat(check_messages(prompt))
        tensor = self.ids(prompt)
        if tensor.ndim != 1:
            raise MercuryError("a prompt is text, a list of chat messages or a list of token ids")
        return tensor.tolist()

    def around(self, prompt: Any, suffix: object, plain: bool) -> tuple[list[int], list[int]]:
        """What comes before the reply, and what after it."""
        if suffix is None or not self.config.fill_in:
            return self.prompt(prompt, plain), self._part(suffix)
        if not isinstance(prompt, str) and len(prompt) and isinstance(prompt[0], Mapping):
            raise MercuryError("suffix goes with the text before a gap, and not with chat messages")
        start = [self.text().start_id] * self.config.start_token
        return start + self.config.fill_in.prompt(self._part(prompt), self._part(suffix)), []

    def ids(self, values: Any) -> Tensor:
        try:
            ids = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise MercuryError(f"expected token ids: {first_line(error)}") from error
        size = self.config.model.vocab_size
        if not ids.numel() or ids.is_floating_point() or ids.min() < 0 or ids.max() >= size:
            raise MercuryError(f"token ids must be one or more whole numbers in [0, {size})")
        return ids.long()

    def text(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MercuryError(
                "text needs a tokenizer, and this model has none; name one as tokenizer="
            )
        return self.tokenizer

    def _part(self, part: object) -> list[int]:
        if isinstance(part, str):
            return self.text().encode(part) if part else []
        return [] if part is None else self.ids(part).flatten().tolist()


def is_many(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return not prompt or not isinstance(prompt[0], Mapping | numbers.Number)
    return getattr(prompt, "ndim", 1) == 2
