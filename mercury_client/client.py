"""`generate` and `stream`, as a model from `mercury.load` has them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mercury_client.errors import ClientError
from mercury_client.transport import Transport

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]

_LOOPBACK = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class Response:
    text: str
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    completion_tokens: int
    forward_passes: int | None  # None from a server that does not count them


@dataclass(frozen=True)
class Update:
    text: str  # all that is final; it only grows
    delta: str  # what this update added to `text`
    draft: str  # with `diffusing=True`, `text` and then the block being refined
    result: Response | None  # set on the last update


class MercuryClient:
    def __init__(
        self,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float | None = 600,
        model: str | None = None,
    ) -> None:
        """`timeout` is the longest silence, in seconds. `model` is for a server with several."""
        address = base_url or os.environ.get("MERCURY_BASE_URL") or _LOOPBACK
        self._http = Transport(address, api_key or os.environ.get("MERCURY_API_KEY"), timeout)
        self.base_url, self._name = self._http.base_url, model
        self._model: dict[str, Any] | None = None

    def model(self) -> dict[str, Any]:
        """The model's entry in `/v1/models`, which is asked for once."""
        if self._model is None:
            listed = self._http.call("/v1/models").get("data") or []
            named = [entry for entry in listed if entry.get("id") == self._name]
            if len(named or listed) != 1:
                names = ", ".join(str(entry.get("id")) for entry in listed) or "none"
                raise ClientError(f"name one of the models at {self.base_url}: {names}")
            self._model = (named or listed)[0]
        return self._model

    def generate(self, prompt: Prompt, **options: Any) -> Response:
        """Text is a user's turn for a model that chats, and is continued by any other."""
        answer = self._http.call(*self._call(prompt, options))
        (choice,) = answer["choices"]
        return _response(_text(choice), choice["finish_reason"], answer.get("usage"))

    def stream(
        self, prompt: Prompt, *, diffusing: bool = False, **options: Any
    ) -> Iterator[Update]:
        """Closing the iterator cancels the reply."""
        route, body = self._call(prompt, options)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        chunks = self._http.events(route, body | ({"diffusing": True} if diffusing else {}))
        return _updates(chunks, diffusing)

    def _call(self, prompt: Prompt, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        for name in sorted(options.keys() & {"stream", "n"}):
            raise ClientError(f"{name} is no option here: call generate or stream for each reply")
        body = {"model": self._name or self.model()["id"], **options}
        if isinstance(prompt, str):
            if options.get("suffix") is not None:
                return "/v1/fim/completions", body | {"prompt": prompt}
            if self.model().get("chat", True):
                prompt = [{"role": "user", "content": prompt}]
        elif not isinstance(prompt, Sequence) or any(isinstance(x, str | list) for x in prompt):
            raise ClientError("a prompt is text, a list of chat messages or a list of token ids")
        if prompt and isinstance(prompt[0], Mapping):
            return "/v1/chat/completions", body | {"messages": prompt}
        return "/v1/completions", body | {"prompt": prompt}


def _updates(chunks: Iterator[Any], diffusing: bool) -> Iterator[Update]:
    text, draft, reason, usage = "", "", "", None
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or []:
            reason, before = choice.get("finish_reason") or reason, (text, draft)
            if diffusing:
                draft = _text(choice) or draft
                text = draft[: choice.get("committed", len(draft) if reason else 0)]
            else:
                text = draft = text + _text(choice)
            if (text, draft) != before:
                yield Update(text, text[len(before[0]) :], draft, None)
    yield Update(text, "", text, _response(text, reason, usage))


def _text(choice: dict[str, Any]) -> str:
    part = choice.get("message") or choice.get("delta") or {}
    return part.get("content") or choice.get("text") or ""


def _response(text: str, finish_reason: str, usage: dict[str, Any] | None) -> Response:
    usage = usage or {}
    counts = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    return Response(text, finish_reason, *counts, usage.get("forward_passes"))
