"""The HTTP routes, and the guards before them."""

import asyncio
import base64
import hashlib
import hmac
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.requests import ClientDisconnect

from mercury.errors import MercuryError
from mercury.schema import ByteSize
from mercury.serving import calls
from mercury.serving.answer import GONE, Answer, refusal
from mercury.serving.async_engine import Runner
from mercury.serving.shapes import Completion, model_entry

_BODY_SECONDS = 30
_ROUTES: dict[str, Callable[[Mapping[str, Any]], calls.Call]] = {
    "/v1/chat/completions": calls.chat_call,
    "/v1/completions": calls.text_call,
    "/v1/fim/completions": calls.fill_in_call,
}


class _Routes:
    def __init__(self, runner: Runner, name: str, api_key: str | None) -> None:
        self._runner, self._api_key = runner, api_key
        self._model = model_entry(runner.lm, name, runner.limits)
        self._preparing, self._pool = 0, ThreadPoolExecutor(2, "prepare")

    async def complete(self, request: Request) -> Response:
        route, runner, values = request.scope["route"].path, self._runner, dict[str, Any]()

        def count(status: int) -> None:
            runner.metrics.calls.labels(route, status).inc()

        def prepare() -> tuple[calls.Call, list[Any]]:
            values.update(calls.read_body(body))
            call = _ROUTES[route](values)
            return call, runner.requests(call.prompts, call.options, call.samples, plain=True)

        try:
            self._admit(request)
            body = await _body(request, runner.limits.max_body)
            runner.check_room(self._preparing + 1)
            self._preparing += 1
            try:
                call, requests = await asyncio.wrap_future(self._pool.submit(prepare))
            finally:
                self._preparing -= 1
            completion = Completion(self._model, "messages" in values, call, requests)
            return Answer(runner, call, requests, completion, count)
        except (MercuryError, HTTPException) as error:
            response = refusal(error, values)
            count(response.status_code)
            return response

    async def models(self, request: Request) -> Response:
        """Mercury's API also lists them under each route."""
        self._admit(request)
        route = request.scope["route"].path.removesuffix("/models")
        listed = route == "/v1" or route in self._model["supported_endpoints"]
        return JSONResponse({"object": "list", "data": [self._model] * listed})

    async def model(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse(self._model)

    async def health(self) -> Response:
        if not self._runner.alive:
            raise HTTPException(503, "the engine has stopped; see the server's log")
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._admit(request)
        page, kind = self._runner.metrics.page()
        return Response(page, media_type=kind)

    def _admit(self, request: Request) -> None:
        # Any page that the user visits could otherwise spend this machine's time.
        if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            raise HTTPException(403, "pages of other origins may not call this server")
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not same:
            problem = "the API key is wrong" if key else "send the API key as a bearer token"
            raise HTTPException(401, problem, {"www-authenticate": "Bearer"})


def make_app(runner: Runner, name: str, api_key: str | None = None) -> FastAPI:
    routes = _Routes(runner, name, api_key)
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages load from a CDN
    for route in _ROUTES:
        app.post(route)(routes.complete)
        app.get(f"{route}/models")(routes.models)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    page, policy = _playground()

    @app.get("/")
    async def playground() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    @app.exception_handler(AnyHTTPException)
    async def refused(request: Request, error: AnyHTTPException) -> Response:
        if error.status_code in (404, 405):
            error.detail = f"there is no {request.method} {request.url.path}"
        return refusal(error)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return refusal(RuntimeError("the server failed; see its log"))

    return app


async def _body(request: Request, most: ByteSize) -> bytes:
    large = HTTPException(413, f"the body is larger than {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > most:
                    raise large
    except TimeoutError as error:
        raise HTTPException(408, f"the body did not arrive in {_BODY_SECONDS} s") from error
    except ClientDisconnect as error:
        raise HTTPException(GONE, "the body was cut off") from error
    return bytes(body)


def _playground() -> tuple[str, str]:
    """The page, and a policy under which it can load nothing and run no script but its own."""
    page = Path(__file__).with_name("playground.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'"
    return page, f"default-src 'none'; img-src data:; {allowed}"
