"""JSON and server-sent events over HTTP. No redirect is followed, so the key goes to one host."""

import contextlib
import email.utils
import http.client
import json
import re
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

from mercury_client.errors import APIError, ClientError, ConnectionFailed, TimedOut

_MAX_TIMEOUT_SECONDS = 1e9  # A much larger timeout overflows in the socket library.
_PRINTABLE_ASCII_WITHOUT_SPACE = re.compile("[!-~]+")


class Transport:
    """Makes calls to one server, each over a new connection."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float | None) -> None:
        self.base_url = base_url.rstrip("/").removesuffix("/v1")
        if not _is_valid_address(self.base_url):
            raise ClientError("the server's address must look like http://127.0.0.1:8000")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ClientError("api_key must be printable ASCII")
        if timeout is not None and not 0 < timeout < _MAX_TIMEOUT_SECONDS:
            raise ClientError(f"timeout must be some seconds, or None for no limit; got {timeout}")
        self._url = urllib.parse.urlsplit(self.base_url)
        self._timeout = timeout
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none, and return the JSON object that comes back."""
        with self._open(route, body) as response:
            return self._parse(response.read())

    def events(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """POST `body`, and return an iterator of the events' JSON objects.

        If the server refuses the call, the error is raised now, and not at the first event.
        """
        events = self._read_events(route, body)
        next(events)
        return events

    def _read_events(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """Yield None once the server has accepted the call, and then each event."""
        with self._open(route, body) as response:
            yield None
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                event = self._parse(data)
                if "error" in event:
                    raise _api_error(data, None)
                yield event
        raise ConnectionFailed(f"the stream from {self.base_url} ended before the reply did")

    @contextlib.contextmanager
    def _open(self, route: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        """Yield a successful response. A network error, even while it is read, becomes ours."""
        try:
            payload = None if body is None else json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise ClientError(f"an option cannot be sent: {error}") from error
        is_https = self._url.scheme == "https"
        connection_class = http.client.HTTPSConnection if is_https else http.client.HTTPConnection
        connection = connection_class(self._url.netloc, timeout=self._timeout)
        try:
            method = "GET" if body is None else "POST"
            connection.request(method, self._url.path + route, payload, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    refusal = _api_error(response.read(), response.status)
                    refusal.retry_after = _seconds_until(response.getheader("retry-after"))
                    raise refusal
                yield response
        except TimeoutError as error:
            raise TimedOut(f"{self.base_url} sent nothing for {self._timeout} s") from error
        except ConnectionRefusedError as error:
            advice = "start it with `mercury serve`, or give its address"
            raise ConnectionFailed(f"no server listens at {self.base_url}; {advice}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionFailed(f"the call to {self.base_url} failed: {error!r}") from error
        finally:
            connection.close()

    def _parse(self, data: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(values := json.loads(data), dict):
                return values
        raise ClientError(f"{self.base_url} is no Mercury server: it sent {data[:60]!r}")


def _is_valid_address(base_url: str) -> bool:
    try:
        url = urllib.parse.urlsplit(base_url)
        port = url.port  # Reading it raises an error if it is not a number.
    except ValueError:
        return False
    if url.scheme not in ("http", "https") or not url.hostname or port == 0:
        return False
    if url.username or url.query:
        return False
    return _PRINTABLE_ASCII_WITHOUT_SPACE.fullmatch(base_url) is not None


def _seconds_until(retry_after: str | None) -> float | None:
    """Return the seconds of a Retry-After header, which holds a number or a date."""
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, float(retry_after or ""))
    with contextlib.suppress(TypeError, ValueError):
        return max(
            0.0, email.utils.parsedate_to_datetime(retry_after or "").timestamp() - time.time()
        )
    return None


def _api_error(data: bytes, status: int | None) -> APIError:
    """Return the error in a response. One from a proxy, say, may not have OpenAI's shape."""
    try:
        body = json.loads(data)
        error = body.get("error", body)  # Older versions of vLLM have no wrapper.
        return APIError(error["message"], status, error.get("code"))
    except (ValueError, KeyError, TypeError, AttributeError):
        return APIError(" ".join(data[:200].decode(errors="replace").split()) or "refused", status)
