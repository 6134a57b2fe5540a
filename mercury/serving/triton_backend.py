"""The Python back end of a repository from `mercury export-triton`. Only Triton can import it.

Every repository that has been written names this module and its class, so neither may move.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from mercury.api import load
from mercury.errors import MercuryError
from mercury.logs import log_to_stderr
from mercury.serving.async_engine import AsyncEngine, Output, RequestGroup
from mercury.serving.limits import Limits, QueueFullError
from mercury.serving.protocol import SamplingParameters, read_json_object
from mercury.serving.triton_repository import FORMAT_VERSION

_DRAIN_SECONDS = 60
_FINAL_RESPONSE = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    """The class that Triton looks for. It calls `initialize`, `execute` and `finalize`."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the repository's export, with the options of `load` in its `config.pbtxt`."""
        log_to_stderr()
        config = json.loads(arguments["model_config"])
        options = {name: value["string_value"] for name, value in config["parameters"].items()}
        version = options.pop("format_version", None)
        if version != str(FORMAT_VERSION):
            raise MercuryError(f"the repository has format version {version}; upgrade Mercury")
        folder = Path(arguments["model_repository"], arguments["model_version"], "export")
        limits = Limits(batch_size=config["max_batch_size"])
        self._engine = AsyncEngine(load(folder, **options), limits)
        self._can_stream = triton.using_decoupled_model_transaction_policy(config)

    def execute(self, requests: list[Any]) -> None:
        """Queue `requests` and return at once, so that later ones can join the running batch."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._submit(request, sender)
            except QueueFullError as error:
                _send_error(sender, str(error), triton.TritonError.UNAVAILABLE)
            except MercuryError as error:
                _send_error(sender, str(error), triton.TritonError.INVALID_ARG)

    def finalize(self) -> None:
        """Let the running requests finish, and stop the engine."""
        self._engine.close(_DRAIN_SECONDS)

    def _submit(self, request: Any, sender: Any) -> None:
        """Submit one engine request for each row of a Triton request."""
        prompts = _read_input(request, "text_input")
        streams = any(_read_input(request, "stream"))
        if streams and not self._can_stream:
            raise MercuryError("stream needs a repository that was written with streaming=true")
        parameters = _read_input(request, "sampling_parameters") or [""] * len(prompts)
        rows = []
        for prompt, text in zip(prompts, parameters, strict=True):
            values = read_json_object(text or "{}", "sampling_parameters")
            options = SamplingParameters.parse(values).options()
            if "logprobs" in options:
                raise MercuryError("logprobs is not supported, since no output tensor holds them")
            rows += self._engine.prepare([prompt], options)
        self._engine.submit(_Responder(self._engine, sender, len(rows), streams).group, rows)


class _Responder:
    """Sends the responses to one Triton request.

    Each response has a row for every row of the request, which is empty if it has no new text.
    """

    def __init__(self, engine: AsyncEngine, sender: Any, num_rows: int, streams: bool) -> None:
        self._engine = engine
        self._sender = sender
        self._streams = streams
        self._unsent_texts = [""] * num_rows
        self._finish_reasons = [""] * num_rows
        # Even without streaming it takes an output after each pass, to notice a cancellation.
        self.group = RequestGroup(self._on_output, "text")

    def _on_output(self, index: int, output: Output) -> None:
        if not self.group.cancelled and self._respond(index, output):
            self._engine.cancel(self.group)

    def _respond(self, index: int, output: Output) -> bool:
        """Send a response if one is due, and return whether it was the final one."""
        if isinstance(output, Exception):
            _send_error(self._sender, str(output), triton.TritonError.INTERNAL)
            return True
        if self._sender.is_cancelled():
            _send_error(self._sender, "the request was cancelled", triton.TritonError.CANCELLED)
            return True
        self._unsent_texts[index] += output.delta
        self._finish_reasons[index] = output.result.finish_reason if output.result else ""
        is_final = all(self._finish_reasons)
        if is_final or (self._streams and (output.delta or output.result)):
            tensors = [
                _text_tensor("text_output", self._unsent_texts),
                _text_tensor("finish_reason", self._finish_reasons),
            ]
            flags = _FINAL_RESPONSE if is_final else 0
            self._sender.send(triton.InferenceResponse(tensors), flags=flags)
            self._unsent_texts = [""] * len(self._unsent_texts)
        return is_final


def _read_input(request: Any, name: str) -> list[Any]:
    """Return the input tensor `name`, of shape [rows, 1], as a list. It is empty if not given."""
    tensor = triton.get_input_tensor_by_name(request, name)
    values = [] if tensor is None else tensor.as_numpy().ravel().tolist()
    try:
        return [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError as error:
        raise MercuryError(f"{name} is not UTF-8") from error


def _text_tensor(name: str, texts: list[str]) -> Any:
    return triton.Tensor(name, np.array([[text.encode()] for text in texts], object))


def _send_error(sender: Any, message: str, code: Any) -> None:
    error = triton.TritonError(message, code)
    sender.send(triton.InferenceResponse(error=error), flags=_FINAL_RESPONSE)
