"""From text, chats or token ids to the ids that a model reads."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.engine.request import PromptTooLongError
from mercury.errors import MercuryError, first_line
from mercury.text.chat import Chat, Message, check_messages
from mercury.text.tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]

# A text of more characters than this for each token of the context may be far too long.
_USUAL_CHARACTERS_PER_TOKEN = 8
_CUT_MARGIN = 64  # Cutting a text changes at most a few of the tokens before the cut.


class RenderedText(str):
    """A prompt to which the caller has applied any template, so that special tokens are special."""


class Encoder(NamedTuple):
    """Tokenises prompts as one checkpoint expects them."""

    config: CheckpointConfig
    tokenizer: Tokenizer | None
    chat_template_kwargs: Mapping[str, Any] | None = None
    refuses_long_texts: bool = False  # as soon as a part of one exceeds the context

    def prompt(self, prompt: Any, plain: bool = False) -> list[int]:
        """Return the ids of a prompt in any form.

        A chat model takes text for a user's turn, unless `plain` asks it to continue the text.
        """
        if isinstance(prompt, RenderedText):
            tokenizer = self.require_tokenizer()
            ids = self._encode(tokenizer.encode_rendered, str(prompt))
            needs_start = self.config.start_token or not ids
            has_start = ids[:1] == [tokenizer.start_id]
            return [tokenizer.start_id, *ids] if needs_start and not has_start else ids
        if isinstance(prompt, str):
            if self.is_chat(prompt, plain):
                return self._chat(Chat([{"role": "user", "content": prompt}]))
            ids = self._encode(self.require_tokenizer().encode, prompt)
            needs_start = self.config.start_token or not ids  # a prompt is never empty
            return [self.require_tokenizer().start_id, *ids] if needs_start else ids
        if self.is_chat(prompt):
            return self._chat(check_messages(prompt))
        tensor = self.ids(prompt)
        if tensor.ndim != 1:
            raise MercuryError("a prompt is text, a list of chat messages or a list of token ids")
        return tensor.tolist()

    def is_chat(self, prompt: Any, plain: bool = False) -> bool:
        """Return whether `prompt` goes through the chat template."""
        if isinstance(prompt, str):
            return self.config.chat and not plain and not isinstance(prompt, RenderedText)
        return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)

    def prompt_and_suffix(
        self, prompt: Any, suffix: object, plain: bool
    ) -> tuple[list[int], list[int]]:
        """Return the ids before the reply and the ids after it.

        A model that was trained to fill in the middle reads the suffix before the reply too.
        """
        if suffix is None or not self.config.fill_in:
            return self.prompt(prompt, plain), self._text_or_ids(suffix)
        if not isinstance(prompt, str) and len(prompt) and isinstance(prompt[0], Mapping):
            raise MercuryError("suffix goes with the text before a gap, and not with chat messages")
        start = [self.require_tokenizer().start_id] if self.config.start_token else []
        return start + self.config.fill_in.prompt(
            self._text_or_ids(prompt), self._text_or_ids(suffix)
        ), []

    def reply(self, reply: Any) -> list[int]:
        """Return the ids of a text as it follows a prompt, or check the ids that are given."""
        if isinstance(reply, str):
            return (
                self._encode(self.require_tokenizer().encode_continuation, reply) if reply else []
            )
        if isinstance(reply, list | tuple) and not reply:
            return []
        if (ids := self.ids(reply)).ndim != 1:
            raise MercuryError("a reply is text or a list of token ids")
        return ids.tolist()

    def ids(self, values: Any) -> Tensor:
        """Return `values` as a tensor of token ids, or refuse them."""
        try:
            ids = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise MercuryError(f"expected token ids: {first_line(error)}") from error
        size = self.config.model.vocab_size
        are_whole = not ids.is_floating_point()
        ids = ids.long()  # PyTorch cannot compare most unsigned types.
        if not (ids.numel() and are_whole) or ids.min() < 0 or ids.max() >= size:
            raise MercuryError(f"token ids must be one or more whole numbers in [0, {size})")
        return ids

    def require_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, which only text needs."""
        if self.tokenizer is None:
            raise MercuryError(
                "text needs a tokenizer, and this model has none; name one as tokenizer="
            )
        return self.tokenizer

    def _chat(self, chat: Chat) -> list[int]:
        tokenizer = self.require_tokenizer()
        rendered = tokenizer.render_chat(chat.with_defaults(self.chat_template_kwargs))
        return self._encode(tokenizer.encode_rendered, rendered)

    def _encode(self, encode: Callable[[str], list[int]], text: str) -> list[int]:
        """Tokenising megabytes takes seconds and gigabytes, so a long text is tried in part."""
        context_length = self.config.model.context_length
        size = _USUAL_CHARACTERS_PER_TOKEN * (context_length + _CUT_MARGIN)
        while self.refuses_long_texts and 2 * size < len(text):
            if len(encode(text[:size])) > context_length + _CUT_MARGIN:
                raise PromptTooLongError(
                    f"the prompt is too long: the first {size:,} of its {len(text):,} characters"
                    f" leave no room in a context of {context_length}"
                )
            size *= 2
        return encode(text)

    def _text_or_ids(self, part: object) -> list[int]:
        if isinstance(part, str):
            return self._encode(self.require_tokenizer().encode, part) if part else []
        return [] if part is None else self.ids(part).flatten().tolist()


def is_many(prompt: Any) -> bool:
    """Return whether `prompt` is a list of prompts, and not one list of messages or of ids."""
    if isinstance(prompt, list | tuple):
        return not prompt or not isinstance(prompt[0], Mapping | numbers.Number)
    return getattr(prompt, "ndim", 1) == 2
