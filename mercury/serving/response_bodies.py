"""The JSON of models and errors, in the shapes of OpenAI and Inception."""

import re
import time
from collections.abc import Collection

from mercury.api import LanguageModel
from mercury.engine.decoding import SAMPLERS
from mercury.engine.options import decoding_options
from mercury.errors import MercuryError
from mercury.serving.calls import Json
from mercury.serving.limits import Limits

_TEXT_FEATURES = ["json_mode", "structured_outputs", "tools", "reasoning"]
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_ERROR_LENGTH = 500


def model_entry(lm: LanguageModel, name: str, limits: Limits) -> Json:
    """Return the model's entry in `/v1/models`."""
    config = lm.config
    endpoints = ["/v1/chat/completions"] if lm.tokenizer else []
    endpoints.append("/v1/completions")
    if config.fill_in or config.diffusion.objective.whole_sequence:
        endpoints.append("/v1/fim/completions")
    if lm.tokenizer:
        endpoints += ["/v1/edit/completions", "/v1/decisions"]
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
        "supported_features": _TEXT_FEATURES if lm.tokenizer else [],
        "supported_sampling_parameters": list(decoding_options()),
        # The fields that our client, the playground and evaluations read.
        "chat": config.chat,
        "denoises": config.diffusion.denoises,
        "predicts_next_token": config.diffusion.predicts_next_token,
        "samplers": [name for name in SAMPLERS if _can_decode(lm, name)],
        "defaults": lm.options().to_dict(),
        "weights": lm.fingerprint(),
    }


def _can_decode(lm: LanguageModel, sampler: str) -> bool:
    try:
        lm.options(sampler=sampler)
    except MercuryError:
        return False
    return True


def error_body(status: int, message: str, code: str | None, parameters: Collection[str]) -> Json:
    """Return an error in OpenAI's shape. Its `param` is the first of `parameters` in `message`."""
    param = next((word for word in re.findall(r"\w+", message) if word in parameters), None)
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    error = {"message": message[:_MAX_ERROR_LENGTH], "type": kind, "param": param, "code": code}
    return {"error": error}
