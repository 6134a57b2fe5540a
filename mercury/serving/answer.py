"""Send one call's replies as the engine makes them, and give them up if the caller leaves."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from mercury.api import Update
from mercury.engine.request import PromptTooLongError, Request
from mercury.errors import MercuryError
from mercury.serving.async_engine import Detail, Job, Runner
from mercury.serving.calls import Call
from mercury.serving.limits import BusyError, ClosedError
from mercury.serving.shapes import Completion, error_body
from mercury.text.grammar import FormatError

GONE = 499  # nginx's status for a caller that left; it is counted and never sent

_BACKLOG = 64  # updates kept for a slow reader. Each holds all the text, so the oldest can go.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def refusal(error: Exception, names: Iterable[str] = ()) -> JSONResponse:
    status, code, message, headers = 500, None, str(error), dict[str, str]()
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, BusyError):
        status, code, headers = 429, "queue_full", {"retry-after": "1"}
    elif isinstance(error, ClosedError):
        status = 503
    elif isinstance(error, MercuryError):
        status = 400
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return JSONResponse(error_body(status, message, code, names), status, headers)


class Answer(Response):
    def __init__(
        self,
        runner: Runner,
        call: Call,
        requests: Sequence[Request],
        completion: Completion,
        count: Callable[[int], None],
    ) -> None:
        """`count` is told the status that the call ends with."""
        super().__init__()
        self._runner, self._completion, self._count = runner, completion, count
        self._streams, self._loop = call.stream, asyncio.get_running_loop()
        self._news: dict[int, deque[Update | Exception]] = {}
        self._changed, self._gone = asyncio.Event(), False
        detail: Detail = "draft" if call.diffusing else "text" if call.stream else "end"
        self._job = Job(self._listen, detail)
        runner.start(self._job, requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher, status = asyncio.create_task(self._watch(receive)), GONE
        try:
            status = await (
                self._stream(send) if self._streams else self._whole(scope, receive, send)
            )
        finally:
            watcher.cancel()
            self._runner.cancel(self._job)
            self._count(GONE if self._gone else status)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        async for _, news in self._updates():
            if isinstance(news, Exception):
                response = _failed(news)
                break
        else:
            response = JSONResponse(self._completion.whole())
        await response(scope, receive, send)
        return response.status_code

    async def _stream(self, send: Send) -> int:
        async def event(data: str, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for index, news in self._updates():
            if isinstance(news, Exception):
                response = _failed(news)
                await event(bytes(response.body).decode(), more=False)
                return response.status_code
            for chunk in self._completion.chunks(index, news):
                await event(json.dumps(chunk))  # as ASCII: some readers end a line at U+2028
        await event("[DONE]", more=False)
        return 200

    async def _updates(self) -> AsyncIterator[tuple[int, Update | Exception]]:
        while not (self._completion.finished or self._gone):
            await self._changed.wait()
            self._changed.clear()
            fresh, self._news = self._news, {}
            for index, news in ((i, news) for i, backlog in fresh.items() for news in backlog):
                if isinstance(news, Update):
                    self._completion.add(index, news)
                yield index, news

    def _listen(self, index: int, news: Update | Exception) -> None:
        self._loop.call_soon_threadsafe(self._receive, index, news)

    def _receive(self, index: int, news: Update | Exception) -> None:
        self._news.setdefault(index, deque(maxlen=_BACKLOG)).append(news)
        self._changed.set()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = not self._completion.finished
        self._runner.cancel(self._job)
        self._changed.set()


def _failed(error: Exception) -> JSONResponse:
    """Once a reply is under way, only its schema can be the caller's fault."""
    own = isinstance(error, FormatError | ClosedError)
    return refusal(error if own else RuntimeError(str(error)), ["response_format"])
