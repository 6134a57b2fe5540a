"""A client for `mercury serve`. It needs nothing but the standard library."""

from mercury_client.client import MercuryClient, Response, ToolCall, Update
from mercury_client.errors import APIError, ClientError, ConnectionFailed, TimedOut

__all__ = [
    "APIError",
    "ClientError",
    "ConnectionFailed",
    "MercuryClient",
    "Response",
    "TimedOut",
    "ToolCall",
    "Update",
]
