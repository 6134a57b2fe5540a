"""A client with the `generate` and `stream` methods of a model from `mercury.load`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mercury_client.errors import ClientError
from mercury_client.transport import Transport

# A prompt is text, a list of chat messages or a list of token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_DEFAULT_BASE_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class ToolCall:
    """One call that the model has written."""

    id: str  # The message with its result repeats this as `tool_call_id`.
    name: str
    arguments: str  # This is a JSON object, unless the reply was cut off inside it.


@dataclass(frozen=True)
class Response:
    """A finished reply."""

    text: str
    finish_reason: str  # This is "stop", "length" or "tool_calls".
    prompt_tokens: int
    completion_tokens: int
    forward_passes: int | None  # This is None if the server does not count them.
    reasoning: str = ""  # This is what the server sent apart from the text, as `reasoning_content`.
    warning: str | None = None  # Inception's server says here if it has changed a parameter.
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Update:
    """The state of a reply after one chunk of a stream."""

    text: str  # The committed text, which only grows.
    delta: str  # What this update added to `text`.
    draft: str  # With `diffusing=True`, `text` followed by the block that is being refined.
    result: Response | None  # This is set on the last update.


class MercuryClient:
    """A client for `mercury serve`, or for another server of OpenAI's API.

    `api_key` and `base_url` default to the environment's MERCURY_API_KEY and MERCURY_BASE_URL.
    `timeout` is the longest time, in seconds, that the server may send nothing. `model` chooses
    among the models of a server that has several.
    """

    def __init__(
        self,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float | None = 600,
        model: str | None = None,
    ) -> None:
        base_url = base_url or os.environ.get("MERCURY_BASE_URL") or _DEFAULT_BASE_URL
        self._transport = Transport(base_url, api_key or os.environ.get("MERCURY_API_KEY"), timeout)
        self.base_url = self._transport.base_url
        self._model_name = model
        self._model_entry: dict[str, Any] | None = None

    def model(self) -> dict[str, Any]:
        """Return the model's entry in `/v1/models`. The server is asked only once."""
        if self._model_entry is None:
            entries = self._transport.call("/v1/models").get("data") or []
            matches = [entry for entry in entries if entry.get("id") == self._model_name] or entries
            if len(matches) != 1:
                names = ", ".join(str(entry.get("id")) for entry in entries) or "none"
                raise ClientError(f"name one of the models at {self.base_url}: {names}")
            self._model_entry = matches[0]
        return self._model_entry

    def generate(self, prompt: Prompt, **options: Any) -> Response:
        """Return the reply. A chat model answers a text prompt, and any other continues it."""
        route, body = self._route_and_body(prompt, options)
        completion = self._transport.call(route, body)
        (choice,) = completion["choices"]
        response = _response(_text_of(choice), choice["finish_reason"], completion.get("usage"))
        return replace(
            response,
            reasoning=_reasoning_of(choice),
            warning=completion.get("warning"),
            tool_calls=_joined_calls(_call_pieces_of(choice)),
        )

    def stream(
        self, prompt: Prompt, *, diffusing: bool = False, **options: Any
    ) -> Iterator[Update]:
        """Return an iterator of the reply's updates. Closing it cancels the reply."""
        route, body = self._route_and_body(prompt, options)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if diffusing:
            body["diffusing"] = True
        return _updates(self._transport.events(route, body), diffusing)

    def _route_and_body(
        self, prompt: Prompt, options: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        for name in ("n", "stream"):
            if name in options:
                raise ClientError(
                    f"{name} is no option here: call generate or stream for each reply"
                )
        body = {"model": self._model_name or self.model()["id"], **options}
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
    """Yield an update for each chunk with new text, draft or reasoning, and then the result."""
    text = ""
    draft = ""
    finish_reason = ""
    usage = warning = None
    reasoning = ""
    call_pieces: list[dict[str, Any]] = []
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        warning = chunk.get("warning") or warning
        for choice in chunk.get("choices") or []:
            reasoning += _reasoning_of(choice)
            call_pieces += _call_pieces_of(choice)
            finish_reason = choice.get("finish_reason") or finish_reason
            previous_text = text
            previous_draft = draft
            if diffusing:
                draft = _text_of(choice) or draft
                # If a server does not say how much is committed, nothing is until the end.
                text = draft[: choice.get("committed", len(draft) if finish_reason else 0)]
            else:
                text += _text_of(choice)
                draft = text
            if text != previous_text or draft != previous_draft or _reasoning_of(choice):
                yield Update(text, text[len(previous_text) :], draft, None)
    response = replace(
        _response(text, finish_reason, usage),
        reasoning=reasoning,
        warning=warning,
        tool_calls=_joined_calls(call_pieces),
    )
    yield Update(text, "", text, response)


def _message_of(choice: dict[str, Any]) -> dict[str, Any]:
    """Return a chat's message, whole or streamed. The other routes have none."""
    return choice.get("message") or choice.get("delta") or {}


def _text_of(choice: dict[str, Any]) -> str:
    """Return the text of a choice from any route, whole or streamed."""
    return _message_of(choice).get("content") or choice.get("text") or ""


def _reasoning_of(choice: dict[str, Any]) -> str:
    message = _message_of(choice)
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def _call_pieces_of(choice: dict[str, Any]) -> list[dict[str, Any]]:
    return _message_of(choice).get("tool_calls") or []


def _joined_calls(pieces: list[dict[str, Any]]) -> tuple[ToolCall, ...]:
    """In a stream, the pieces of a call share an `index`. A whole reply has one for each call."""
    calls: dict[int, ToolCall] = {}
    for position, piece in enumerate(pieces):
        index, function = piece.get("index", position), piece.get("function") or {}
        earlier = calls.get(index, ToolCall("", "", ""))
        calls[index] = ToolCall(
            earlier.id or piece.get("id") or "",
            earlier.name or function.get("name") or "",
            earlier.arguments + (function.get("arguments") or ""),
        )
    return tuple(calls.values())


def _response(text: str, finish_reason: str, usage: dict[str, Any] | None) -> Response:
    usage = usage or {}
    return Response(
        text,
        finish_reason,
        prompt_tokens=usage.get("prompt_tokens", 0),
        completion_tokens=usage.get("completion_tokens", 0),
        forward_passes=usage.get("forward_passes"),
    )
