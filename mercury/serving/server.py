"""`mercury serve`: from its settings to a process that listens, and drains when it is told to."""

import dataclasses
import ipaddress
import math
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import uvicorn

from mercury.api import load
from mercury.api.loading import LoadOptions
from mercury.errors import MercuryError
from mercury.schema import NonNegative, Range
from mercury.serving.app import make_app
from mercury.serving.async_engine import Runner
from mercury.serving.limits import Limits

_LAST_WORDS = 10  # seconds after a drain, for the last pass and for slow readers


@dataclasses.dataclass(frozen=True)
class ServeConfig(LoadOptions, Limits):
    checkpoint: str
    decoding: dict[str, Any]  # the defaults of every request
    host: str = "127.0.0.1"
    port: Annotated[int, Range(0, 65535)] = 8000
    name: str | None = None
    api_key: str | None = None
    drain_seconds: NonNegative = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host:
            raise MercuryError("host is empty; 0.0.0.0 is every interface")
        key = self.api_key
        if key is not None and not (key.strip() == key != "" and key.isascii()):
            raise MercuryError("api_key must be ASCII text, not empty and with no space at an end")


class _Draining(uvicorn.Server):
    """Replies that outlast the `deadline` end with an error, and not with a broken connection."""

    def __init__(self, settings: uvicorn.Config, deadline: threading.Timer) -> None:
        super().__init__(settings)
        self._deadline = deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._deadline.start()
        try:
            await super().shutdown(sockets)
        finally:
            self._deadline.cancel()


def serve(config: ServeConfig) -> None:
    with _bound(config.host, config.port) as listener:  # now, since loading may take minutes
        lm = load(config.checkpoint, **config.load_options())
        lm.prefer(config.decoding)
        runner = Runner(lm, config)
        app = make_app(runner, config.name or _name_of(config.checkpoint), config.api_key)
        settings = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=math.ceil(config.drain_seconds) + _LAST_WORDS,
        )
        server = _Draining(settings, threading.Timer(config.drain_seconds, runner.close))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again, once drained
            signal.signal(number, server.handle_exit)
        _listen(listener, config)
        server.run([listener])
        runner.close()


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise MercuryError(f"cannot listen on host {host}, port {port}: {reason}") from error
    return listener


def _listen(listener: socket.socket, config: ServeConfig) -> None:
    listener.listen()
    host, port = listener.getsockname()[:2]
    if config.api_key is None and not ipaddress.ip_address(host).is_loopback:
        print("warning: other machines can call this server; set --api-key", file=sys.stderr)
    address = f"[{host}]" if ":" in host else host
    print(f"serving {config.checkpoint} at http://{address}:{port}", flush=True)


def _name_of(checkpoint: str) -> str:
    """A hub id as it is, and a folder without the path to it."""
    if not (folder := Path(checkpoint).resolve()).exists():
        return checkpoint
    return folder.parent.name if folder.name == "export" else folder.name
