"""What a caller sees of a reply, during its passes and at the end."""

import itertools
from dataclasses import dataclass

from mercury.engine.sequence import Sequence

UNDECIDED = "░"


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new tokens, without the end token
    finish_reason: str  # "stop" or "length"
    forward_passes: int


@dataclass(frozen=True)
class Update:
    """The state of a reply after one pass."""

    text: str  # all that is final; it only grows
    delta: str  # what this pass added to `text`
    draft: str  # `text` and then the block being refined, with ░ for each masked token
    result: Generation | None  # set on the last update


def generation_of(reply: Sequence) -> Generation:
    assert reply.finish_reason is not None
    return Generation(reply.text(), reply.token_ids, reply.finish_reason, reply.forward_passes)


def update_of(reply: Sequence, shown: str = "", drafts: bool = True) -> Update:
    """`shown` is the last update's text."""
    text = reply.text()
    if reply.finish_reason:
        return Update(text, text[len(shown) :], text, generation_of(reply))
    # Hold back half a character, and whatever may yet turn out to begin a stop string.
    final = text.rstrip("\ufffd")
    starts = (stop[:size] for stop in reply.options.stop for size in range(1, len(stop)))
    final = final[: len(final) - max((len(s) for s in starts if final.endswith(s)), default=0)]
    return Update(final, final[len(shown) :], _draft(reply) if drafts else final, None)


def _draft(reply: Sequence) -> str:
    decode = reply.request.decode
    if decode is None:
        return ""
    end = min(reply.block_end, reply.eos_position) if reply.block_passes else reply.block_start
    runs = itertools.groupby(
        range(reply.num_prompt_tokens, end), lambda at: reply.masks and reply.is_masked[at]
    )
    return "".join(
        UNDECIDED * len(list(slots)) if hidden else decode(reply.tokens[list(slots)].tolist())
        for hidden, slots in runs
    )
