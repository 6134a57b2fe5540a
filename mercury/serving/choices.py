"""One choice of a response, whole or in pieces, in the shape of a chat or of a completion."""

import secrets
from collections.abc import Callable, Sequence

from mercury.api import Update
from mercury.engine.sequence import TokenLogprob
from mercury.serving.calls import Json
from mercury.text.reply_parts import ReplyParts

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI's API reports this in its place.
_MAX_SPLIT_CHARACTERS = 256  # The offsets catch up after this many that no one token spells.


class Choice:
    """Remembers how much of one reply has been sent. Every part of a reply only grows."""

    def __init__(self, is_diffusing: bool) -> None:
        self._is_diffusing = is_diffusing
        self._sent: str | None = None
        self._num_sent_logprobs = 0

    def whole(self, update: Update) -> Json:
        """Return the choice's own fields in a response that does not stream."""
        raise NotImplementedError

    def news(self, update: Update) -> Json | None:
        """Return the fields of a chunk with whatever is new, or None if nothing is."""
        raise NotImplementedError

    def ending(self, update: Update) -> Json:
        """Return the fields of the chunk that has the finish reason."""
        raise NotImplementedError

    def _new_text(self, committed: str, draft: str) -> str | None:
        """Return the new text, or under `diffusing` the whole draft. None means no change."""
        previous, current = self._sent, draft if self._is_diffusing else committed
        # After a retry, a reply starts again and has to catch up.
        is_behind = not self._is_diffusing and len(current) < len(previous or "")
        if current == previous or is_behind:
            return None
        self._sent = current
        return current if self._is_diffusing else current[len(previous or "") :]

    def _new_logprobs(self, update: Update) -> list[TokenLogprob]:
        entries = (update.logprobs or [])[self._num_sent_logprobs :]
        self._num_sent_logprobs += len(entries)
        return entries

    def _committed(self, text: str) -> Json:
        return {"committed": len(text)} if self._is_diffusing else {}


class TextChoice(Choice):
    """A choice of `/v1/completions`, whose text is the reply as the model wrote it."""

    def __init__(self, is_diffusing: bool) -> None:
        super().__init__(is_diffusing)
        self._offset = 0

    def whole(self, update: Update) -> Json:
        logprobs = None if update.logprobs is None else self.logprobs(update.logprobs, update.text)
        return {"text": update.text, "logprobs": logprobs}

    def news(self, update: Update) -> Json | None:
        text, entries = self._new_text(update.text, update.draft), self._new_logprobs(update)
        if text is None and not entries:
            return None
        if text is None:
            text = update.draft if self._is_diffusing else ""
        logprobs = self.logprobs(entries, update.text) if entries else None
        return {"text": text, "logprobs": logprobs, **self._committed(update.text)}

    def ending(self, update: Update) -> Json:
        return {"text": update.text if self._is_diffusing else "", **self._committed(update.text)}

    def logprobs(
        self, entries: Sequence[TokenLogprob], text: str, first_token: str | None = None
    ) -> Json:
        """Return the columns for the next `entries` of `text`.

        An echoed prompt's `first_token` has no probability.
        """
        first = [] if first_token is None else [first_token]
        tokens = first + [entry.token for entry in entries]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset = _offset_after(token, text, self._offset)
        unknown = [None] * len(first)
        return {
            "tokens": tokens,
            "token_logprobs": [*unknown, *map(_finite_logprob, entries)],
            "top_logprobs": [*unknown, *map(_by_text, entries)],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    """A choice of a chat, whose message has the reply's reasoning, content and calls apart."""

    def __init__(self, is_diffusing: bool, token_bytes: Callable[[int], bytes]) -> None:
        super().__init__(is_diffusing)
        self._token_bytes = token_bytes
        self._sent_reasoning = 0
        self._sent_arguments: list[int] = []  # the characters, for each call that has begun

    def whole(self, update: Update) -> Json:
        parts = update.parts
        message: Json = {"role": "assistant", "content": parts.content, "refusal": None}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            message["content"] = parts.content or None
            message["tool_calls"] = [_new_call(*call) for call in parts.tool_calls]
        logprobs = None if update.logprobs is None else self._logprobs(update.logprobs)
        return {"message": message, "logprobs": logprobs}

    def news(self, update: Update) -> Json | None:
        parts = update.parts
        delta: Json = {"role": "assistant"} if self._sent is None else {}
        if (text := self._new_text(parts.content, update.content_draft)) is not None:
            delta["content"] = text
        if reasoning := parts.reasoning[self._sent_reasoning :]:
            delta["reasoning_content"] = reasoning
            self._sent_reasoning += len(reasoning)
        if calls := self._new_calls(parts):
            delta["tool_calls"] = calls
        entries = self._new_logprobs(update)
        if not (delta or entries):
            return None
        if self._is_diffusing:
            delta["content"] = update.content_draft
        logprobs = self._logprobs(entries) if entries else None
        return {"delta": delta, "logprobs": logprobs, **self._committed(parts.content)}

    def ending(self, update: Update) -> Json:
        delta = {"content": update.content} if self._is_diffusing else {}
        return {"delta": delta, **self._committed(update.content)}

    def _new_calls(self, parts: ReplyParts) -> list[Json]:
        """A call's first piece has its id and its name, and each later one only more arguments."""
        pieces, sent = [], self._sent_arguments
        for index, (name, arguments) in enumerate(parts.tool_calls):
            if index == len(sent):
                pieces.append({"index": index, **_new_call(name, arguments)})
                sent.append(len(arguments))
            elif more := arguments[sent[index] :]:
                pieces.append({"index": index, "function": {"arguments": more}})
                sent[index] = len(arguments)
        return pieces

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        def described(entry: TokenLogprob) -> Json:
            encoded = list(self._token_bytes(entry.token_id))
            return {"token": entry.token, "logprob": _finite_logprob(entry), "bytes": encoded}

        content = [
            described(entry) | {"top_logprobs": list(map(described, entry.top_logprobs))}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


def _new_call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _offset_after(token: str, text: str, offset: int) -> int:
    """The text lacks special tokens, and a token may hold only a part of one of its characters."""
    shown = token.strip("\ufffd")
    if not offset and not text.startswith(shown):
        shown = shown.lstrip(" ")  # SentencePiece drops the space before a text's first word.
    start = text.find(shown, offset, offset + len(shown) + _MAX_SPLIT_CHARACTERS)
    return offset if start < 0 else start + len(shown)


def _finite_logprob(entry: TokenLogprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)


def _by_text(entry: TokenLogprob) -> dict[str, float]:
    """Return the likeliest tokens and the written one. Of two with one text, the likelier stays."""
    values: dict[str, float] = {}
    for one in (*entry.top_logprobs, entry):
        values.setdefault(one.token, _finite_logprob(one))
    return values
