"""The JSON of completions, chunks, models and errors, in the shapes of OpenAI and Inception."""

import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mercury.api import Generation, LanguageModel, Update
from mercury.engine.options import decoding_options
from mercury.engine.request import Request
from mercury.serving.limits import Limits
from mercury.serving.protocol import ChatCompletionBody, GenerationBody

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_ERROR_LENGTH = 500


class CompletionBuilder:
    """Collects the updates of one call's requests, and makes its response or its chunks.

    Each request is one choice, and has the same index. `model` is the result of `model_entry`.
    """

    def __init__(self, model: Json, body: GenerationBody, requests: Sequence[Request]) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatCompletionBody)
        self._requests = requests
        self._results: dict[int, Generation] = {}
        self._streamed: dict[int, str] = {}  # The text or draft that each choice has sent.
        if not self._is_chat:
            kind = "text_completion"
        else:
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model["id"],
            "system_fingerprint": model["weights"][:16],
        }

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self._requests)

    def add(self, index: int, update: Update) -> None:
        """Record the result of choice `index`, if `update` is its last."""
        if update.result is not None:
            self._results[index] = update.result

    def completion(self) -> Json:
        """Return the response to a call that does not stream, once it is `finished`."""
        choices = [
            self._choice(index, result.text, result)
            for index, result in sorted(self._results.items())
        ]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        """Yield the chunks that bring choice `index` up to `update`, after a call of `add`.

        Earlier updates may have been skipped. A `diffusing` chunk holds the whole draft, and any
        other holds the text that is new.
        """
        diffusing = self._body.diffusing
        include_usage = self._body.stream_options.include_usage
        header = {**self._header, "usage": None} if include_usage else self._header
        current = update.draft if diffusing else update.text
        previous = self._streamed.get(index)
        committed = {"committed": len(update.text)} if diffusing else {}
        if current != previous:
            text = current if diffusing else current[len(previous or "") :]
            yield {**header, "choices": [self._choice(index, text, None) | committed]}
            self._streamed[index] = current
        if update.result is not None:
            last = self._choice(index, current if diffusing else None, update.result)
            yield {**header, "choices": [last | committed]}
        if self.finished and include_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, text: str | None, result: Generation | None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if result is not None:
            choice["finish_reason"] = result.finish_reason
            if self._requests[index].decode is None:  # A model with no tokenizer has no text.
                choice["token_ids"] = result.token_ids
        if not self._is_chat:
            return choice | {"text": text or ""}
        if not self._body.stream:
            return choice | {"message": {"role": "assistant", "content": text, "refusal": None}}
        delta = {} if index in self._streamed else {"role": "assistant"}
        if text is not None:
            delta["content"] = text
        return choice | {"delta": delta}

    def _usage(self) -> Json:
        # A prompt is counted once, however many replies it has.
        prompt_tokens = sum(request.given for request in self._requests[:: self._body.n])
        completion_tokens = sum(len(result.token_ids) for result in self._results.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "forward_passes": sum(result.forward_passes for result in self._results.values()),
        }


def model_entry(lm: LanguageModel, name: str, limits: Limits) -> Json:
    """Return the model's entry in `/v1/models`."""
    config = lm.config
    endpoints = ["/v1/chat/completions", "/v1/completions"]
    if config.fill_in or config.diffusion.objective.whole_sequence:
        endpoints.append("/v1/fim/completions")
    return {
        # The fields of OpenAI's API.
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
        # The fields of Inception's API.
        "name": name,
        "context_length": config.model.context_length,
        "max_output_length": min(limits.max_reply_tokens, config.model.context_length - 1),
        "input_modalities": ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": endpoints,
        "supported_features": ["json_mode", "structured_outputs"] if lm.tokenizer else [],
        "supported_sampling_parameters": list(decoding_options()),
        # The fields that our client, the playground and evaluations read.
        "chat": config.chat,
        "denoises": config.diffusion.denoises,
        "predicts_next_token": config.diffusion.predicts_next_token,
        "defaults": lm.options().to_dict(),
        "weights": lm.fingerprint(),
    }


def error_body(status: int, message: str, code: str | None, parameters: Collection[str]) -> Json:
    """Return an error in OpenAI's shape. Its `param` is the first of `parameters` in `message`."""
    param = next((word for word in re.findall(r"\w+", message) if word in parameters), None)
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    error = {"message": message[:_MAX_ERROR_LENGTH], "type": kind, "param": param, "code": code}
    return {"error": error}
