"""The limits on what clients may ask of a server, and the errors of a server with no room."""

import dataclasses

from mercury.engine.options import Options
from mercury.engine.request import PromptTooLongError, Request
from mercury.errors import MercuryError
from mercury.schema import ByteSize, Checked, Count, Index

_MAX_STOP_STRINGS = 16
_MAX_STOP_LENGTH = 256
_MAX_REFINEMENT_STEPS = 4096
_MAX_TEMPERATURE = 100
_MAX_BLOCK_SIZE = 65_536
_DEFAULT_MAX_BODY = ByteSize(2**20)


class QueueFullError(MercuryError):
    """The server has no room for more requests. The client may try again later."""


class ShuttingDownError(MercuryError):
    """The engine has stopped, and will finish no more requests."""

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits(Checked):
    """The limits that the server's owner can set. `docs/serving.md` describes them."""

    batch_size: Count = 32
    max_queue: Index = 256
    max_body: ByteSize = _DEFAULT_MAX_BODY
    max_prompt_tokens: Count | None = None  # None allows whatever fits the model's context.
    max_reply_tokens: Count = 65_536
    prefill_tokens: Count | None = None  # None chooses by the device.

    @property
    def capacity(self) -> int:
        """The most requests that may be running or waiting at once."""
        return self.batch_size + self.max_queue

    def check_options(self, options: Options) -> None:
        """Refuse decoding options that would let one request take too much time or memory."""
        maxima = {
            "max_tokens": self.max_reply_tokens,
            "block_size": _MAX_BLOCK_SIZE,
            "refinement_steps": _MAX_REFINEMENT_STEPS,
            "temperature": _MAX_TEMPERATURE,
        }
        for name, maximum in maxima.items():
            value = getattr(options, name)
            if value is not None and value > maximum:
                raise MercuryError(f"{name} must be at most {maximum} on this server, got {value}")
        longest_stop = max(map(len, options.stop), default=0)
        if len(options.stop) > _MAX_STOP_STRINGS or longest_stop > _MAX_STOP_LENGTH:
            raise MercuryError(
                f"stop takes at most {_MAX_STOP_STRINGS} strings of {_MAX_STOP_LENGTH} characters"
            )

    def check_prompt(self, request: Request) -> None:
        """Refuse a request whose prompt and suffix exceed `max_prompt_tokens`."""
        if self.max_prompt_tokens is not None and request.num_input_tokens > self.max_prompt_tokens:
            raise PromptTooLongError(
                f"the prompt is too long: {request.num_input_tokens} tokens, and this server takes"
                f" {self.max_prompt_tokens}"
            )
