"""Have a server answer an evaluation's prompts, in place of a loaded model.

The times are measured at the client, so they include the network and the server's queue.
"""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from http import HTTPStatus
from typing import Any, NamedTuple

from mercury.data.rows import Fields
from mercury.engine.options import sample_seed
from mercury.errors import MercuryError
from mercury.evaluation.questions import KeyedPrompt, unanswered_row
from mercury.evaluation.tasks.base import ModelInfo, Prompt
from mercury.schema import without_none
from mercury.text.chat import Chat
from mercury_client import APIError, ClientError, ConnectionFailed, MercuryClient

logger = logging.getLogger(__name__)

# These failures may pass, as may any status from 500 on and a lost connection.
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS,
)
_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 8.0
# A request gives up once it has waited this long, or longer if the server says that it is busy.
_PATIENCE_SECONDS = 15.0
_PATIENCE_WHEN_BUSY_SECONDS = 600.0
# vLLM, DeepSeek and llama.cpp each have their own code for a prompt that is too long.
_TOO_LONG = re.compile(
    "maximum (?:context|model) length|context (?:length|size|window)", re.IGNORECASE
)
# Any server of OpenAI's API understands these options. The others are Mercury's own.
_COMMON_OPTIONS = {
    *("temperature", "top_p", "max_tokens", "seed", "stop", "suffix", "response_format"),
    *("reasoning_effort", "chat_template_kwargs", "ignore_eos"),
}
_SEED_STRIDE = 1_000_003  # Other servers may keep only 31 bits of a seed.


class _Response(NamedTuple):
    row: Fields
    # When its last attempt began and ended, by `time.perf_counter`.
    started_at: float
    received_at: float


class _BusyClock:
    """Counts the seconds in which at least one request is open, leaving out waits and failures."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []  # They never overlap.

    def add(self, start: float, end: float) -> float:
        """Record a request's span, and return how much of it no earlier one has covered."""
        overlapping = [span for span in self._spans if span[0] <= end and start <= span[1]]
        self._spans = [span for span in self._spans if span not in overlapping]
        starts, ends = zip((start, end), *overlapping, strict=True)
        self._spans.append((min(starts), max(ends)))
        return max(max(ends) - min(starts) - sum(last - first for first, last in overlapping), 0)


class Endpoint:
    """One model of a running server.

    `defaults` are the decoding options that the server reports for the model. `settings` and
    `provenance` go into `results.json`.
    """

    def __init__(self, address: str, model_name: str | None) -> None:
        with _client_errors_explained():
            self._client = MercuryClient(base_url=address, model=model_name)
            model = self._client.model()
        self.model_info = ModelInfo(model.get("chat", True), _refuse_to_count_tokens)
        self.defaults: dict[str, Any] = model.get("defaults", {})
        self.settings: dict[str, Any] = {
            "endpoint_model": model_name or model["id"],
            "chat": self.model_info.chat,
        }
        self.provenance: dict[str, Any] = {"machine": f"the server at {self._client.base_url}"}
        if "weights" in model:
            self.provenance["weights"] = {"sha256": model["weights"]}
        self._is_mercury = "defaults" in model
        # A chat that names no limit may run to the end of the context, where a loaded model stops.
        self._limit: dict[str, int] = {}
        if limit := self.defaults.get("max_tokens"):
            self._limit["max_tokens"] = min(limit, model.get("max_output_length", limit))
        self._abandoned = (
            threading.Event()
        )  # Tells the threads that nobody waits for their replies.
        self._warnings: set[str] = set()
        self._too_long_message = ""

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse an option that another kind of server might ignore, while we recorded it."""
        if not self._is_mercury and (own := options.keys() - _COMMON_OPTIONS):
            raise MercuryError(
                f"{min(own)} is an option of Mercury, and {self._client.base_url} is another server"
            )

    def generate_rows(
        self,
        options: Mapping[str, Any],
        batch_size: int,
        num_task_prompts: int,
        prompts: Sequence[KeyedPrompt],
    ) -> Iterator[list[Fields]]:
        """Answer `prompts` with `batch_size` requests open at a time, and yield the ungraded rows.

        A row's `seconds` are those that no earlier row's request covered, so they add up to the
        wall-clock time less any waits between attempts.
        On a resume, `prompts` are only some of the task's `num_task_prompts`. It is an error if all
        of the task's prompts are too long, and so such rows are held back until one is answered.
        """
        self._abandoned.clear()
        held_rows: list[Fields] = []
        pool = ThreadPoolExecutor(batch_size)
        clock = _BusyClock()
        try:
            futures = [pool.submit(self._request_with_retries, keyed, options) for keyed in prompts]
            for future in as_completed(futures):
                with _client_errors_explained():
                    row, started_at, received_at = future.result()
                held_rows.append(row | {"seconds": clock.add(started_at, received_at)})
                was_answered = "latency_seconds" in row
                if was_answered:
                    yield held_rows
                    held_rows = []
            if len(held_rows) == num_task_prompts:
                raise MercuryError(f"no prompt of the task fits; for one, {self._too_long_message}")
            yield held_rows
        finally:
            self._abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _request_with_retries(self, keyed: KeyedPrompt, options: Mapping[str, Any]) -> _Response:
        seed, sample = options["seed"], keyed.key.sample
        seed = (
            sample_seed(seed, sample)
            if self._is_mercury
            else (seed + sample * _SEED_STRIDE) % 2**31
        )
        limit = self._limit if options.get("template") is None else {}  # It has its own length.
        options = {**limit, **options, "seed": seed}
        if isinstance(keyed.prompt, Chat) and keyed.prompt.variables:
            variables = keyed.prompt.with_defaults(options.get("chat_template_kwargs")).variables
            # As a variable they are only rendered, so calls stay in the text as they do locally.
            tools = None if self._is_mercury else variables.pop("tools", None)
            options |= without_none({"tools": tools, "chat_template_kwargs": variables or None})
        delay, waited = _FIRST_DELAY_SECONDS, 0.0
        while True:
            started_at = time.perf_counter()
            try:
                return _Response(self._request(keyed, options), started_at, time.perf_counter())
            except ClientError as error:
                code = getattr(error, "code", None)
                if code == "context_length_exceeded" or (
                    isinstance(error, APIError) and _TOO_LONG.search(str(error))
                ):
                    self._too_long_message = str(error)
                    return _Response(unanswered_row(keyed.key), started_at, started_at)
                wait = max(getattr(error, "retry_after", None) or delay, _FIRST_DELAY_SECONDS)
                waited += wait
                if waited > _patience_for(error) or self._abandoned.wait(wait):
                    raise
            delay = min(2 * delay, _MAX_DELAY_SECONDS)

    def _request(self, keyed: KeyedPrompt, options: Mapping[str, Any]) -> Fields:
        """Return the row of one reply, which is streamed so that its first token can be timed."""
        started_at = time.perf_counter()
        first_token_seconds = None
        for update in self._client.stream(keyed.prompt, **options):
            if first_token_seconds is None:
                first_token_seconds = time.perf_counter() - started_at
            if self._abandoned.is_set():
                raise ClientError("the evaluation has ended")
            result = update.result
        assert result is not None
        if result.warning:
            self._warn_once(f"the server says: {result.warning!r:.200}")
        if result.reasoning and not result.text:
            self._warn_once("a reply ended in its reasoning, and counts as wrong; raise max_tokens")
        is_counted = result.prompt_tokens or result.completion_tokens
        return {
            "id": keyed.key.id,
            "sample": keyed.key.sample,
            "text": result.text,
            "finish_reason": result.finish_reason,
            "tokens": result.completion_tokens if is_counted else None,
            "forward_passes": result.forward_passes,
            "first_token_seconds": first_token_seconds,
            "latency_seconds": time.perf_counter() - started_at,
            **({"reasoning": result.reasoning} if result.reasoning else {}),
        }

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("warning: %s", message)


def _patience_for(error: ClientError) -> float:
    """Return how many seconds in all a request may wait to be tried again after `error`."""
    if not isinstance(error, APIError):
        return _PATIENCE_SECONDS if isinstance(error, ConnectionFailed) else 0
    if error.code == "insufficient_quota":
        return 0
    if error.status == HTTPStatus.TOO_MANY_REQUESTS or error.retry_after is not None:
        return _PATIENCE_WHEN_BUSY_SECONDS
    status = error.status or 0
    is_transient = status in _TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return _PATIENCE_SECONDS if is_transient else 0


@contextlib.contextmanager
def _client_errors_explained() -> Iterator[None]:
    """Turn the client's errors into a `MercuryError` that names the endpoint."""
    try:
        yield
    except ClientError as error:
        unauthorised = getattr(error, "status", None) == HTTPStatus.UNAUTHORIZED
        hint = "; set MERCURY_API_KEY" if unauthorised else ""
        raise MercuryError(f"endpoint: {error}{hint}") from error


def _refuse_to_count_tokens(prompt: Prompt) -> int:
    raise MercuryError("this task counts its prompts' tokens, so it needs a checkpoint")
