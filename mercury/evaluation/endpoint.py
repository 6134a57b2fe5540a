"""Have a server answer an evaluation's prompts. Its times include the network and its queue."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from mercury.data.rows import Fields
from mercury.engine.options import sample_seed
from mercury.errors import MercuryError
from mercury.evaluation.questions import Ask, unanswered
from mercury.evaluation.tasks.base import Prompt, Reader
from mercury_client import APIError, ClientError, MercuryClient

_PATIENCE = 60  # tries, a second apart, while the server's queue is full


class Endpoint:
    def __init__(self, address: str, name: str | None) -> None:
        with _explained():
            self._client = MercuryClient(base_url=address, model=name)
            self._model = self._client.model()
        self.reader = Reader(self._model.get("chat", True), _uncounted)
        self.defaults: dict[str, Any] = self._model.get("defaults", {})
        self.settings: dict[str, Any] = {"endpoint_model": name or self._model["id"]}
        self.settings["chat"] = self.reader.chat
        self.facts: dict[str, Any] = {"machine": f"the server at {self._client.base_url}"}
        if "weights" in self._model:
            self.facts["weights"] = {"sha256": self._model["weights"]}
        self._abandoned, self._too_long = False, ""

    def replies(
        self, options: Mapping[str, Any], batch_size: int, total: int, asks: Sequence[Ask]
    ) -> Iterator[list[Fields]]:
        """`batch_size` calls are open at a time. A row's `seconds` are those since the last row.

        It is an error if all `total` prompts of the task are too long.
        """
        rows: list[Fields] = []
        pool, clock, self._abandoned = ThreadPoolExecutor(batch_size), time.perf_counter(), False
        try:
            for call in as_completed([pool.submit(self._ask, ask, options) for ask in asks]):
                with _explained():
                    row, ended = call.result()
                rows.append(row | {"seconds": max(ended - clock, 0)})
                clock = max(clock, ended)
                if "latency_seconds" in row:
                    yield rows
                    rows = []
            if len(rows) == total:
                raise MercuryError(f"no prompt of the task fits; for one, {self._too_long}")
            yield rows
        finally:
            self._abandoned = True
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, ask: Ask, options: Mapping[str, Any]) -> tuple[Fields, float]:
        own = {**options, "seed": sample_seed(options["seed"], ask.key[1])}
        for tries_left in reversed(range(_PATIENCE)):
            try:
                return self._row(ask, own), time.perf_counter()
            except APIError as error:
                if error.code == "context_length_exceeded":
                    self._too_long = str(error)
                    break
                if error.status != 429 or not tries_left or self._abandoned:
                    raise
            time.sleep(1)
        return unanswered(ask.key), time.perf_counter()

    def _row(self, ask: Ask, options: Mapping[str, Any]) -> Fields:
        began, first = time.perf_counter(), None
        for update in self._client.stream(ask.prompt, **options):
            first = first or time.perf_counter() - began
            if self._abandoned:
                raise ClientError("the evaluation has ended")
            result = update.result
        assert result is not None
        return unanswered(ask.key) | {
            "text": result.text,
            "finish_reason": result.finish_reason,
            "tokens": result.completion_tokens,
            "forward_passes": result.forward_passes,
            "first_token_seconds": first,
            "latency_seconds": time.perf_counter() - began,
        }


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        hint = "; set MERCURY_API_KEY" if getattr(error, "status", None) == 401 else ""
        raise MercuryError(f"endpoint: {error}{hint}") from error


def _uncounted(prompt: Prompt) -> int:
    raise MercuryError("this task counts its prompts' tokens, so it needs a checkpoint")
