"""Start the HTTP server, and let its replies finish when a signal tells it to stop."""

import dataclasses
import functools
import logging
import math
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import uvicorn

from mercury.api.loading import LoadOptions
from mercury.errors import MercuryError
from mercury.schema import NonNegative, Positive, Range
from mercury.serving.access import ANY_ORIGIN, Access
from mercury.serving.app import make_app
from mercury.serving.async_engine import AsyncEngine
from mercury.serving.connections import TimedConnection
from mercury.serving.limits import Limits
from mercury.serving.protocol import refuse_conflicting_options

logger = logging.getLogger(__name__)

# Connections stay open this long after `drain_seconds`, for the last pass and for slow clients.
_GRACE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class ServeConfig(LoadOptions, Limits):
    """The model that `mercury serve` loads, where it listens, and its limits."""

    checkpoint: str
    decoding: dict[str, Any]  # The default decoding options of every request.
    host: str = "127.0.0.1"
    port: Annotated[int, Range(0, 65535)] = 8000
    name: str | None = None
    api_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    idle_seconds: Positive = 30
    drain_seconds: NonNegative = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host:
            raise MercuryError("host is empty; 0.0.0.0 is every interface")
        key = self.api_key
        if key is not None and (not key or key != key.strip() or not key.isascii()):
            raise MercuryError("api_key must be ASCII text, not empty and with no space at an end")


class _DrainingServer(uvicorn.Server):
    """A server that closes the engine once a shutdown has lasted `drain_seconds`.

    A reply that is still unfinished then ends with an error, and not with a broken connection.
    """

    def __init__(self, config: uvicorn.Config, engine: AsyncEngine, drain_seconds: float) -> None:
        super().__init__(config)
        self._close_engine = threading.Timer(drain_seconds, engine.close)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._close_engine.start()
        try:
            await super().shutdown(sockets)
        finally:
            self._close_engine.cancel()


def serve(config: ServeConfig, on_listening: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_listening` is given the URL once clients can connect."""
    refuse_conflicting_options()
    # The port is claimed first, because loading may take minutes and the port may be taken.
    with _bind(config.host, config.port) as listener:
        host, port, *_ = listener.getsockname()
        access = Access.of(config.api_key, config.allowed_origins, host)
        lm = config.load(config.checkpoint)
        lm.prefer(config.decoding)
        engine = AsyncEngine(lm, config)
        app = make_app(engine, config.name or _model_name(config.checkpoint), access)
        connection = functools.partial(TimedConnection, idle_seconds=config.idle_seconds)
        uvicorn_config = uvicorn.Config(
            app,
            http=cast(type[TimedConnection], connection),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=math.ceil(config.idle_seconds),
            timeout_graceful_shutdown=math.ceil(config.drain_seconds) + _GRACE_SECONDS,
        )
        server = _DrainingServer(uvicorn_config, engine, config.drain_seconds)
        # After its shutdown, uvicorn restores these handlers and raises the signal again. The
        # default handlers would then end the process with a failing status.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        listener.listen()
        if config.api_key is None and not access.checks_host:
            logger.warning("warning: other machines can call this server; set --api-key")
        elif config.api_key is None and ANY_ORIGIN in access.origins:
            logger.warning("warning: any page that you visit can call this server; set --api-key")
        on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])
        engine.close()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise MercuryError(f"cannot listen on host {host}, port {port}: {reason}") from error
    return listener


def _model_name(checkpoint: str) -> str:
    """Return a hub id as it is, and for a folder its name, or its run's name if it is `export`."""
    folder = Path(checkpoint).resolve()
    if not folder.exists():
        return checkpoint
    return folder.parent.name if folder.name == "export" else folder.name
