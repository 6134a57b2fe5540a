"""What a route makes of a body: the engine's requests, and what builds the response from them."""

from collections.abc import Iterator, Sequence
from typing import Any

from mercury.api import Generation, Update
from mercury.engine.request import Request
from mercury.serving.async_engine import OutputKind

Json = dict[str, Any]


class Call:
    """Collects the updates of one HTTP call's requests, and makes its response or its chunks.

    A subclass prepares its requests when it is constructed, and refuses bad input there.
    """

    def __init__(self, requests: Sequence[Request], output_kind: OutputKind = "final") -> None:
        self.requests = requests
        self.output_kind = output_kind  # The response is a stream unless this is "final".
        self._results: dict[int, Generation] = {}

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self.requests)

    def add(self, index: int, update: Update) -> None:
        """Record the result of request `index`, if `update` is its last."""
        if update.result is not None:
            self._results[index] = update.result

    def response(self) -> Json:
        """Return the response to a call that does not stream, once it is `finished`."""
        raise NotImplementedError

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        """Yield the chunks that bring a stream up to `update`, after a call of `add`."""
        raise NotImplementedError
