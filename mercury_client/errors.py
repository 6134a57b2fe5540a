"""The errors that the client raises. Each message is a single line."""


class ClientError(Exception):
    """The base of the client's errors. It is raised itself for a bad argument or response."""


class APIError(ClientError):
    """The server refused or failed. `status` is None if the error came during a stream."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message if status is None else f"{message} (HTTP {status})")
        self.status = status
        self.code = code


class ConnectionFailed(ClientError, ConnectionError):
    """The server could not be reached, or the connection broke before the reply ended."""


class TimedOut(ClientError, TimeoutError):
    """The server sent nothing for longer than the client's `timeout`."""
