"""The Python back end of a repository from `mercury export-triton`. Only Triton can import it.

Every repository names this module and its class, so neither may move.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from mercury.api import Update, load
from mercury.errors import MercuryError
from mercury.serving.async_engine import Job, Runner
from mercury.serving.calls import chosen_options, read_body
from mercury.serving.limits import BusyError, Limits
from mercury.serving.triton_repository import FORMAT_VERSION

_DRAIN_SECONDS = 60
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        options = {name: value["string_value"] for name, value in config["parameters"].items()}
        if (version := options.pop("format_version", None)) != str(FORMAT_VERSION):
            raise MercuryError(f"the repository has format version {version}; upgrade Mercury")
        folder = Path(arguments["model_repository"], arguments["model_version"], "export")
        limits = Limits(batch_size=config["max_batch_size"])
        self._runner = Runner(load(folder, **options), limits)
        self._can_stream = triton.using_decoupled_model_transaction_policy(config)

    def execute(self, requests: list[Any]) -> None:
        """It returns at once, so that later requests join the batch that is running."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._start(request, sender)
            except MercuryError as error:
                kinds = triton.TritonError
                code = kinds.UNAVAILABLE if isinstance(error, BusyError) else kinds.INVALID_ARG
                _fail(sender, error, code)

    def finalize(self) -> None:
        self._runner.close(_DRAIN_SECONDS)

    def _start(self, request: Any, sender: Any) -> None:
        prompts = _column(request, "text_input")
        streams = any(_column(request, "stream"))
        if streams and not self._can_stream:
            raise MercuryError("stream needs a repository that was written with streaming=true")
        rows = []
        parameters = _column(request, "sampling_parameters") or [""] * len(prompts)
        for prompt, text in zip(prompts, parameters, strict=True):
            options = chosen_options(read_body(text or "{}", "sampling_parameters"), [])
            rows += self._runner.requests([prompt], options, 1, plain=False)
        self._runner.start(_Answer(self._runner, sender, len(rows), streams).job, rows)


class _Answer:
    """A response has a row for each row of its request, and is empty where there is no news."""

    def __init__(self, runner: Runner, sender: Any, rows: int, streams: bool) -> None:
        self._runner, self._sender, self._streams = runner, sender, streams
        self._texts, self._reasons = [""] * rows, [""] * rows
        self.job = Job(self._listen, "text")  # so that it hears of a cancellation after each pass

    def _listen(self, index: int, news: Update | Exception) -> None:
        if not self.job.cancelled and self._send(index, news):
            self._runner.cancel(self.job)

    def _send(self, index: int, news: Update | Exception) -> bool:
        """Whether that was the last response."""
        if isinstance(news, Exception):
            _fail(self._sender, news, triton.TritonError.INTERNAL)
            return True
        if self._sender.is_cancelled():
            _fail(self._sender, "the request was cancelled", triton.TritonError.CANCELLED)
            return True
        self._texts[index] += news.delta
        self._reasons[index] = news.result.finish_reason if news.result else ""
        last = all(self._reasons)
        if last or (self._streams and (news.delta or news.result)):
            columns = {"text_output": self._texts, "finish_reason": self._reasons}
            tensors = [
                triton.Tensor(name, np.array([[text.encode()] for text in texts], object))
                for name, texts in columns.items()
            ]
            self._sender.send(triton.InferenceResponse(tensors), flags=_FINAL * last)
            self._texts = [""] * len(self._texts)
        return last


def _column(request: Any, name: str) -> list[Any]:
    tensor = triton.get_input_tensor_by_name(request, name)
    values = [] if tensor is None else tensor.as_numpy().ravel().tolist()
    try:
        return [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError as error:
        raise MercuryError(f"{name} is not UTF-8") from error


def _fail(sender: Any, problem: object, code: Any) -> None:
    error = triton.TritonError(str(problem), code)
    sender.send(triton.InferenceResponse(error=error), flags=_FINAL)
