"""What a caller sees of a sequence, during its passes and at the end."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from mercury.engine.engine import Engine
from mercury.engine.sequence import Sequence

UNDECIDED = "░"


@dataclass(frozen=True)
class Generation:
    """A finished reply."""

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


def generation_of(sequence: Sequence) -> Generation:
    """Return the reply of a finished sequence."""
    assert sequence.finish_reason is not None
    return Generation(
        sequence.text(), sequence.token_ids, sequence.finish_reason, sequence.forward_passes
    )


def updates_of(sequence: Sequence, engine: Engine) -> Iterator[Update]:
    """Run `engine`, whose only sequence this is, and yield an update after each pass."""
    shown = ""
    for _ in engine.drain():
        update = update_of(sequence, shown)
        shown = update.text
        yield update


def update_of(sequence: Sequence, shown: str = "", drafts: bool = True) -> Update:
    """Return the update after one whose text was `shown`. It shows masks only with `drafts`."""
    text = sequence.text()
    if sequence.finish_reason:
        return Update(text, text[len(shown) :], text, generation_of(sequence))
    # Hold back half a character, and whatever may yet turn out to begin a stop string.
    text = text.rstrip("\ufffd")
    stop_prefixes = (stop[:size] for stop in sequence.options.stop for size in range(1, len(stop)))
    held_back = max((len(prefix) for prefix in stop_prefixes if text.endswith(prefix)), default=0)
    text = text[: len(text) - held_back]
    return Update(text, text[len(shown) :], _draft(sequence, text) if drafts else text, None)


def _draft(sequence: Sequence, text: str) -> str:
    """Return the reply so far, which starts with `text`, with its masks.

    Uniform noise is shown as the tokens that it is.
    """
    decode = sequence.request.decode
    if decode is None:
        return ""
    positions = range(sequence.num_prompt_tokens, min(sequence.preview_end, sequence.eos_position))
    has_masks = sequence.mask_token_id is not None
    runs = itertools.groupby(positions, lambda position: has_masks and sequence.is_masked[position])
    draft = "".join(
        UNDECIDED * len(list(run)) if is_masked else decode(sequence.tokens[list(run)].tolist())
        for is_masked, run in runs
    )
    # A character that is split among tokens is undecided until all of its bytes are there.
    return draft[: len(text)] + draft[len(text) :].replace("\ufffd", UNDECIDED)
