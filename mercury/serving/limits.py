"""What one caller may ask of a server."""

import dataclasses

from mercury.engine.options import Options
from mercury.engine.request import PromptTooLongError, Request
from mercury.errors import MercuryError
from mercury.schema import ByteSize, Checked, Count, Index

_MOST_STOPS, _LONGEST_STOP = 16, 256
_MOST_STEPS, _HOTTEST = 4096, 100


class BusyError(MercuryError):
    """The queue is full."""


class ClosedError(MercuryError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits(Checked):
    batch_size: Count = 32
    max_queue: Index = 256
    max_body: ByteSize = ByteSize(2**20)  # noqa: RUF009 (an int)
    max_prompt_tokens: Count | None = None  # None: the context
    max_reply_tokens: Count = 65_536

    @property
    def capacity(self) -> int:
        return self.batch_size + self.max_queue

    def check_options(self, options: Options) -> None:
        bounds = {
            "max_tokens": self.max_reply_tokens,
            "block_size": Limits.max_reply_tokens,
            "refinement_steps": _MOST_STEPS,
            "temperature": _HOTTEST,
        }
        for name, most in bounds.items():
            if (value := getattr(options, name) or 0) > most:
                raise MercuryError(f"{name} must be at most {most} on this server, got {value}")
        if len(options.stop) > _MOST_STOPS or any(len(x) > _LONGEST_STOP for x in options.stop):
            raise MercuryError(
                f"stop takes at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters"
            )

    def check_prompt(self, request: Request) -> None:
        if self.max_prompt_tokens and request.given > self.max_prompt_tokens:
            raise PromptTooLongError(
                f"the prompt is too long: {request.given} tokens, and this server takes"
                f" {self.max_prompt_tokens}"
            )
