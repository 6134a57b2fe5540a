"""Have a server answer an evaluation's prompts, in place of a loaded model.

The times are measured at the client, so they include the network and the server's queue.
"""

import contextlib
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
from mercury_client import APIError, ClientError, MercuryClient

# While the server's queue is full, a request is tried this many times, a second apart.
_MAX_ATTEMPTS = 60


class _Response(NamedTuple):
    row: Fields
    received_at: float  # By `time.perf_counter`.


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
        self._abandoned = False  # Tells the threads that nobody waits for their replies.
        self._too_long_message = ""

    def generate_rows(
        self,
        options: Mapping[str, Any],
        batch_size: int,
        num_task_prompts: int,
        prompts: Sequence[KeyedPrompt],
    ) -> Iterator[list[Fields]]:
        """Answer `prompts` with `batch_size` requests open at a time, and yield the ungraded rows.

        A row's `seconds` are those since the row before it, so they add up to the wall-clock time.
        On a resume, `prompts` are only some of the task's `num_task_prompts`. It is an error if all
        of the task's prompts are too long, and so such rows are held back until one is answered.
        """
        self._abandoned = False
        held_rows: list[Fields] = []
        pool = ThreadPoolExecutor(batch_size)
        last_received_at = time.perf_counter()
        try:
            futures = [pool.submit(self._request_with_retries, keyed, options) for keyed in prompts]
            for future in as_completed(futures):
                with _client_errors_explained():
                    row, received_at = future.result()
                held_rows.append(row | {"seconds": max(received_at - last_received_at, 0)})
                last_received_at = max(last_received_at, received_at)
                was_answered = "latency_seconds" in row
                if was_answered:
                    yield held_rows
                    held_rows = []
            if len(held_rows) == num_task_prompts:
                raise MercuryError(f"no prompt of the task fits; for one, {self._too_long_message}")
            yield held_rows
        finally:
            self._abandoned = True
            pool.shutdown(wait=False, cancel_futures=True)

    def _request_with_retries(self, keyed: KeyedPrompt, options: Mapping[str, Any]) -> _Response:
        options = {**options, "seed": sample_seed(options["seed"], keyed.key.sample)}
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                return _Response(self._request(keyed, options), time.perf_counter())
            except APIError as error:
                if error.code == "context_length_exceeded":
                    self._too_long_message = str(error)
                    break
                queue_is_full = error.status == HTTPStatus.TOO_MANY_REQUESTS
                if not queue_is_full or not attempts_left or self._abandoned:
                    raise
            time.sleep(1)
        return _Response(unanswered_row(keyed.key), time.perf_counter())

    def _request(self, keyed: KeyedPrompt, options: Mapping[str, Any]) -> Fields:
        """Return the row of one reply, which is streamed so that its first token can be timed."""
        started_at = time.perf_counter()
        first_token_seconds = None
        for update in self._client.stream(keyed.prompt, **options):
            if first_token_seconds is None:
                first_token_seconds = time.perf_counter() - started_at
            if self._abandoned:
                raise ClientError("the evaluation has ended")
            result = update.result
        assert result is not None
        return {
            "id": keyed.key.id,
            "sample": keyed.key.sample,
            "text": result.text,
            "finish_reason": result.finish_reason,
            "tokens": result.completion_tokens,
            "forward_passes": result.forward_passes,
            "first_token_seconds": first_token_seconds,
            "latency_seconds": time.perf_counter() - started_at,
        }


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
