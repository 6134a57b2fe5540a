"""The errors that the client raises. Each message is a single line."""


class ClientError(Exception):
    """The base of the client's errors. It is raised itself for a bad argument or response."""


class APIError(ClientError):
    """The server refused or failed. `status` is None if the error came during a stream.

    `retry_after` is the seconds after which the server asks to be tried again, if it says.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message if status is None else f"{message} (HTTP {status})")
        self.status = status
        self.code = code
        self.retry_after = retry_after


class ConnectionFailed(ClientError, ConnectionError):
    """The server could not be reached, or the connection broke before the reply ended."""


class TimedOut(ClientError, TimeoutError):
    """The server sent nothing for longer than the client's `timeout`."""
