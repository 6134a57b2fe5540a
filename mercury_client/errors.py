"""What the client raises. Each message is a single line."""


class ClientError(Exception):
    pass


class APIError(ClientError):
    """The server's own refusal or failure. `status` is None if it came during a stream."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message if status is None else f"{message} (HTTP {status})")
        self.status, self.code = status, code


class ConnectionFailed(ClientError, ConnectionError):
    pass


class TimedOut(ClientError, TimeoutError):
    pass
