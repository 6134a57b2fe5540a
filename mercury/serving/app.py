"""The HTTP routes, and the checks that come before them."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mercury.errors import MercuryError
from mercury.schema import ByteSize
from mercury.serving import metrics, protocol
from mercury.serving.access import Access
from mercury.serving.async_engine import AsyncEngine
from mercury.serving.calls import Call
from mercury.serving.completions import CompletionCall
from mercury.serving.decisions import DecisionsBody, DecisionsCall
from mercury.serving.response_bodies import model_entry
from mercury.serving.responses import CLIENT_DISCONNECTED, GenerationResponse, error_response

_BODY_TIMEOUT_SECONDS = 30
_NUM_PREPARING_THREADS = 2
# Each route's body, and the call that answers it.
_GENERATION_ROUTES: dict[str, tuple[type[protocol.Body], Callable[..., Call]]] = {
    "/v1/chat/completions": (protocol.ChatCompletionBody, CompletionCall),
    "/v1/completions": (protocol.CompletionBody, CompletionCall),
    "/v1/fim/completions": (protocol.FillInBody, CompletionCall),
    "/v1/edit/completions": (protocol.EditBody, CompletionCall),
    "/v1/decisions": (DecisionsBody, DecisionsCall),
}


def make_app(engine: AsyncEngine, model_name: str, access: Access) -> FastAPI:
    """Return the ASGI application that serves `engine`."""
    handlers = _Handlers(engine, model_name, access)
    # FastAPI's documentation pages are left out, because they load scripts from another site.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for route in _GENERATION_ROUTES:
        app.post(route)(handlers.generate)
        app.get(f"{route}/models")(handlers.list_models)
    app.get("/v1/models")(handlers.list_models)
    app.get("/v1/models/{name:path}")(handlers.get_model)
    app.get("/health")(handlers.health)
    app.get("/metrics")(handlers.metrics)
    app.get("/")(handlers.playground)
    app.exception_handler(HTTPException)(_on_http_error)
    app.exception_handler(Exception)(_on_unexpected_error)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    return app


class _Handlers:
    """The handlers of the routes, and the state that they share."""

    def __init__(self, engine: AsyncEngine, model_name: str, access: Access) -> None:
        self._engine = engine
        self._access = access
        self._model = model_entry(engine.lm, model_name, engine.limits)
        self._playground = Path(__file__).with_name("playground.html").read_text("utf-8")
        self._playground_policy = _content_security_policy(self._playground)
        # Parsing and tokenising run on these threads, so that they do not block the event loop.
        self._threads = ThreadPoolExecutor(_NUM_PREPARING_THREADS, "prepare")
        self._num_preparing = 0

    async def generate(self, request: Request) -> Response:
        route = request.scope["route"].path
        engine = self._engine
        parameters: dict[str, Any] = {}  # Kept out here, so that an error can name one of them.

        def record_status(status: int) -> None:
            engine.metrics.http_requests.labels(route, status).inc()

        def prepare(data: bytes) -> Call:
            parameters.update(protocol.read_json_object(data))
            body_class, call_class = _GENERATION_ROUTES[route]
            return call_class(engine, self._model, body_class.parse(parameters))

        try:
            self._access.check(request.headers)
            data = await _read_body(request, engine.limits.max_body)
            # Calls that are being prepared count against the queue, or they could pile up.
            engine.check_capacity(self._num_preparing + 1)
            self._num_preparing += 1
            try:
                call = await asyncio.wrap_future(self._threads.submit(prepare, data))
            finally:
                self._num_preparing -= 1
            return GenerationResponse(engine, call, record_status)
        except (MercuryError, HTTPException) as error:
            response = error_response(error, parameters)
            record_status(response.status_code)
            return response

    async def list_models(self, request: Request) -> Response:
        """Inception's API also has ROUTE/models, which lists the models that support ROUTE."""
        self._access.check(request.headers)
        route = request.scope["route"].path.removesuffix("/models")
        is_listed = route == "/v1" or route in self._model["supported_endpoints"]
        return JSONResponse({"object": "list", "data": [self._model] if is_listed else []})

    async def get_model(self, request: Request) -> Response:
        self._access.check(request.headers)
        return JSONResponse(self._model)

    async def health(self) -> Response:
        if not self._engine.is_alive:
            raise HTTPException(503, "the engine has stopped; see the server's log")
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._access.check(request.headers)
        return Response(self._engine.metrics.render(), media_type=metrics.MEDIA_TYPE)

    async def playground(self) -> Response:
        headers = {"content-security-policy": self._playground_policy}
        return HTMLResponse(self._playground, headers=headers)


async def _on_http_error(request: Request, error: HTTPException) -> Response:
    if error.status_code in (404, 405):
        error.detail = f"there is no {request.method} {request.url.path}"
    return error_response(error)


async def _on_unexpected_error(request: Request, error: Exception) -> Response:
    return error_response(RuntimeError("the server failed; see its log"))


async def _read_body(request: Request, max_bytes: ByteSize) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > max_bytes:  # A chunked body states no length.
                    raise too_large
    except TimeoutError as error:
        raise HTTPException(408, f"the body did not arrive in {_BODY_TIMEOUT_SECONDS} s") from error
    except ClientDisconnect as error:
        raise HTTPException(CLIENT_DISCONNECTED, "the body was cut off") from error
    return bytes(body)


def _content_security_policy(page: str) -> str:
    """Return a policy under which `page` runs only its own script and calls only this server."""
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; img-src data:; script-src 'sha256-{digest}';"
        " style-src 'unsafe-inline'; connect-src 'self'"
    )
