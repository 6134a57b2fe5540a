"""The JSON of answers, chunks and errors, as OpenAI's and Mercury's clients read it."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mercury.api import Generation, LanguageModel, Update
from mercury.engine.options import decoding_options
from mercury.engine.request import Request
from mercury.serving.calls import Call
from mercury.serving.limits import Limits

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion:
    """One call's replies, as they come in."""

    def __init__(self, model: Json, chat: bool, call: Call, requests: Sequence[Request]) -> None:
        self._chat, self._call, self._requests = chat, call, requests
        self._results: dict[int, Generation] = {}
        self._shown: dict[int, str] = {}
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * call.stream if chat else "text_completion",
            "created": int(time.time()),
            "model": model["id"],
            "system_fingerprint": model["weights"][:16],
        }

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self._requests)

    def add(self, index: int, update: Update) -> None:
        if update.result is not None:
            self._results[index] = update.result

    def whole(self) -> Json:
        choices = [self._choice(i, one.text, one) for i, one in sorted(self._results.items())]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        """Updates before this one may have been skipped."""
        diffusing, shown = self._call.diffusing, self._shown.get(index)
        head = {**self._head, **({"usage": None} if self._call.include_usage else {})}
        now = update.draft if diffusing else update.text
        extra = {"committed": len(update.text)} if diffusing else {}
        if now != shown:
            text = now if diffusing else now[len(shown or "") :]
            yield {**head, "choices": [self._choice(index, text, None) | extra]}
            self._shown[index] = now
        if update.result is not None:
            last = self._choice(index, now if diffusing else None, update.result)
            yield {**head, "choices": [last | extra]}
        if self.finished and self._call.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, text: str | None, result: Generation | None) -> Json:
        choice: Json = {"index": index, "logprobs": None}
        choice["finish_reason"] = result and result.finish_reason
        if result and self._requests[index].decode is None:  # it is all that such a model can say
            choice["token_ids"] = result.token_ids
        if not self._chat:
            return choice | {"text": text or ""}
        if not self._call.stream:
            return choice | {"message": {"role": "assistant", "content": text, "refusal": None}}
        role = {} if index in self._shown else {"role": "assistant"}
        return choice | {"delta": role | ({} if text is None else {"content": text})}

    def _usage(self) -> Json:
        prompt = sum(request.given for request in self._requests[:: self._call.samples])
        reply = sum(len(one.token_ids) for one in self._results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "forward_passes": sum(one.forward_passes for one in self._results.values()),
        }


def model_entry(lm: LanguageModel, name: str, limits: Limits) -> Json:
    """OpenAI's fields, Mercury's, and then what our own client and playground ask."""
    card = lm.config
    fills_in = bool(card.fill_in) or card.diffusion.objective.whole_sequence
    routes = ["chat/completions", "completions", *["fim/completions"] * fills_in]
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
        "name": name,
        "context_length": card.model.context_length,
        "max_output_length": min(limits.max_reply_tokens, card.model.context_length - 1),
        "input_modalities": ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": [f"/v1/{route}" for route in routes],
        "supported_features": ["json_mode", "structured_outputs"] if lm.tokenizer else [],
        "supported_sampling_parameters": list(decoding_options()),
        "chat": card.chat,
        "denoises": card.diffusion.denoises,
        "predicts_next_token": card.diffusion.predicts_next_token,
        "defaults": lm.options().to_dict(),
        "weights": lm.fingerprint(),
    }


def error_body(status: int, message: str, code: str | None, names: Iterable[str] = ()) -> Json:
    """`param` is the first of the call's `names` that the message has."""
    names = set(names)
    param = next((word for word in re.findall(r"\w+", message) if word in names), None)
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message[:500], "type": kind, "param": param, "code": code}}
