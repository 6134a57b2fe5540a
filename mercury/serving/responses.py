"""Send a call's replies as the engine makes them, and cancel them if the client disconnects."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection

from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from mercury.api import Update
from mercury.engine.request import PromptTooLongError
from mercury.errors import MercuryError
from mercury.serving.async_engine import AsyncEngine, Output, RequestGroup
from mercury.serving.calls import Call
from mercury.serving.limits import QueueFullError, ShuttingDownError
from mercury.serving.response_bodies import error_body
from mercury.text.grammar import FormatError

# This is nginx's status for a client that disconnected. It appears only in the metrics.
CLIENT_DISCONNECTED = 499

# The most updates of one request that are kept for a slow client. Each holds all of the text so
# far, so the oldest can be dropped.
_MAX_PENDING_UPDATES = 64
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_response(error: Exception, parameters: Collection[str] = ()) -> JSONResponse:
    """Return the response for `error`. `parameters` are the names that the client sent."""
    status = 500
    message = str(error)
    code = None
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
        code = "invalid_api_key" if status == 401 else None
        headers = dict(error.headers or {})
    elif isinstance(error, QueueFullError):
        status = 429
        code = "queue_full"
        headers = {"retry-after": "1"}
    elif isinstance(error, ShuttingDownError):
        status = 503
    elif isinstance(error, MercuryError):
        status = 400
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return JSONResponse(error_body(status, message, code, parameters), status, headers)


class GenerationResponse(Response):
    """The response to a call that generates text, as one JSON object or as server-sent events.

    Constructing it submits the requests, so a full queue is refused before any status is sent.
    `record_status` is called once, with the status that the call ends with.
    """

    def __init__(
        self, engine: AsyncEngine, call: Call, record_status: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._engine = engine
        self._call = call
        self._record_status = record_status
        self._streams = call.output_kind != "final"
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, deque[Output]] = {}  # By the index of the request.
        self._wake_up = asyncio.Event()
        self._disconnected = False
        self._group = RequestGroup(self._on_output, call.output_kind)
        engine.submit(self._group, call.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        status = CLIENT_DISCONNECTED
        try:
            if self._streams:
                status = await self._send_stream(send)
            else:
                response = await self._whole_response()
                await response(scope, receive, send)
                status = response.status_code
        finally:
            watcher.cancel()
            self._engine.cancel(self._group)
            self._record_status(CLIENT_DISCONNECTED if self._disconnected else status)

    async def _whole_response(self) -> JSONResponse:
        async for _, output in self._outputs():
            if isinstance(output, Exception):
                return _generation_error(output)
        if not self._call.finished:
            return error_response(HTTPException(CLIENT_DISCONNECTED, "the client has gone"))
        return JSONResponse(self._call.response())

    async def _send_stream(self, send: Send) -> int:
        """Send the events, and return the status to record. An error is the last event."""

        async def send_event(data: str, is_last: bool = False) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for index, output in self._outputs():
            if isinstance(output, Exception):
                response = _generation_error(output)
                await send_event(bytes(response.body).decode(), is_last=True)
                return response.status_code
            for chunk in self._call.chunks(index, output):
                # The JSON is ASCII, because some clients would end a line at U+2028.
                await send_event(json.dumps(chunk))
        await send_event("[DONE]", is_last=True)
        return 200

    async def _outputs(self) -> AsyncIterator[tuple[int, Output]]:
        """Yield each output with its request's index, until all finish or the client is gone."""
        while not (self._call.finished or self._disconnected):
            await self._wake_up.wait()
            self._wake_up.clear()
            pending = self._pending
            self._pending = {}
            for index, outputs in pending.items():
                for output in outputs:
                    if isinstance(output, Update):
                        self._call.add(index, output)
                    yield index, output

    def _on_output(self, index: int, output: Output) -> None:
        """Pass an output from the engine's thread to the event loop."""
        self._loop.call_soon_threadsafe(self._add_pending, index, output)

    def _add_pending(self, index: int, output: Output) -> None:
        self._pending.setdefault(index, deque(maxlen=_MAX_PENDING_UPDATES)).append(output)
        self._wake_up.set()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._disconnected = not self._call.finished
        self._engine.cancel(self._group)
        self._wake_up.set()


def _generation_error(error: Exception) -> JSONResponse:
    """Once a reply is under way, only a schema can be the client's fault."""
    if not isinstance(error, FormatError | ShuttingDownError):
        error = RuntimeError(str(error))  # Even a `MercuryError` is then a 500.
    return error_response(error, ["response_format", "tools"])
