"""JSON and server-sent events over HTTP. It follows no redirect, so the key goes to one host."""

import contextlib
import http.client
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from mercury_client.errors import APIError, ClientError, ConnectionFailed, TimedOut


class Transport:
    def __init__(self, base_url: str, api_key: str | None, timeout: float | None) -> None:
        self.base_url, self._timeout = base_url.rstrip("/").removesuffix("/v1"), timeout
        try:
            self._url = url = urllib.parse.urlsplit(self.base_url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or url.username or url.query or not re.fullmatch("[!-~]+", self.base_url):
            raise ClientError("the server's address must look like http://127.0.0.1:8000")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ClientError("api_key must be printable ASCII")
        if timeout is not None and not 0 < timeout < 1e9:
            raise ClientError(f"timeout must be some seconds, or None for no limit; got {timeout}")
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with self._open(route, body) as response:
            return _parsed(response.read(), self.base_url)

    def events(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """It connects and is refused now, and not at the first event."""

        def read() -> Iterator[Any]:
            with self._open(route, body) as response:
                yield None
                for line in (line for line in response if line.startswith(b"data:")):
                    if (data := line[5:].strip()) == b"[DONE]":
                        return
                    if "error" in (event := _parsed(data, self.base_url)):
                        raise _refusal(data, None)
                    yield event
            raise ConnectionFailed(f"the stream from {self.base_url} ended before the reply did")

        next(events := read())
        return events

    @contextlib.contextmanager
    def _open(self, route: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        try:
            payload = None if body is None else json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise ClientError(f"an option cannot be sent: {error}") from error
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=self._timeout)
        try:
            method = "GET" if body is None else "POST"
            connection.request(method, self._url.path + route, payload, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise _refusal(response.read(), response.status)
                yield response
        except TimeoutError as error:
            raise TimedOut(f"{self.base_url} sent nothing for {self._timeout} s") from error
        except ConnectionRefusedError as error:
            hint = "start it with `mercury serve`, or give its address"
            raise ConnectionFailed(f"no server listens at {self.base_url}; {hint}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionFailed(f"the call to {self.base_url} failed: {error!r}") from error
        finally:
            connection.close()


def _parsed(data: bytes, source: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(data), dict):
            return values
    raise ClientError(f"{source} is no Mercury server: it sent {data[:60]!r}")


def _refusal(data: bytes, status: int | None) -> APIError:
    try:
        error = json.loads(data)["error"]
        return APIError(error["message"], status, error.get("code"))
    except (ValueError, KeyError, TypeError):
        return APIError(" ".join(data[:200].decode(errors="replace").split()) or "refused", status)
