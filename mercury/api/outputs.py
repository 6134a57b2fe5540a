"""What a caller sees of a sequence, during its passes and at the end."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from mercury.engine.engine import Engine
from mercury.engine.sequence import Sequence, TokenLogprob
from mercury.text.reply_parts import ReplyParts, ToolCall, without_partial

UNDECIDED = "░"
_NO_PARTS = ReplyParts()


class _HasParts:
    """Gives the parts of a chat's reply their public names, which are those of the HTTP API."""

    text: str

    @property
    def parts(self) -> ReplyParts:
        return ReplyParts(content=self.text)

    @property
    def reasoning_content(self) -> str:
        return self.parts.reasoning

    @property
    def content(self) -> str:
        """The text without the reasoning and the calls."""
        return self.parts.content

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self.parts.tool_calls)


@dataclass(frozen=True)
class Generation(_HasParts):
    """A finished reply. Programs store `vars` of it, so a plain reply has just these fields."""

    text: str  # the whole reply; under `response_format` it is `content`, so that it parses
    token_ids: list[int]  # the new tokens, without the end token
    finish_reason: str  # "stop" or "length"
    forward_passes: int

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        return None

    @property
    def reasoning_tokens(self) -> int:
        return 0


@dataclass(frozen=True)
class _DetailedGeneration(Generation):
    """A reply that has log-probabilities, reasoning or calls."""

    logprobs: list[TokenLogprob] | None = None  # for `token_ids`
    reasoning_tokens: int = 0
    parts: ReplyParts = _NO_PARTS


@dataclass(frozen=True)
class Update(_HasParts):
    """The state of a reply after one pass."""

    text: str  # all that is final; it only grows
    delta: str  # what this pass added to `text`
    draft: str  # `text` and then the block being refined, with ░ for each masked token
    result: Generation | None  # set on the last update
    logprobs: list[TokenLogprob] | None = None  # of the tokens that are final
    parts: ReplyParts = field(default=_NO_PARTS, repr=False, compare=False)
    content_draft: str = field(default="", repr=False, compare=False)  # `draft`, as in `content`


def generation_of(sequence: Sequence) -> Generation:
    """Return the reply of a finished sequence."""
    assert sequence.finish_reason is not None
    request, text, ids = sequence.request, sequence.text(), sequence.token_ids
    parts, logprobs = _split(sequence, text, is_final=True), _logprobs(sequence)
    shown = parts.content if sequence.options.response_format else text
    plain = shown, ids, sequence.finish_reason, sequence.forward_passes
    if logprobs is None and parts == ReplyParts(content=text):
        return Generation(*plain)
    reasoning_tokens = 0
    if parts.reasoning and request.layout and request.decode:
        reasoning_tokens = request.layout.count_reasoning_tokens(ids, request.decode)
    return _DetailedGeneration(*plain, logprobs, reasoning_tokens, parts)


def updates_of(sequence: Sequence, engine: Engine) -> Iterator[Update]:
    """Run `engine`, whose only sequence this is, and yield an update after each pass."""
    shown = ""
    for _ in engine.drain():
        update = update_of(sequence, shown)
        shown = update.text
        yield update


def update_of(sequence: Sequence, shown: str = "", drafts: bool = True) -> Update:
    """Return the update after one whose text was `shown`. It shows masks only with `drafts`."""
    if sequence.finish_reason:
        result = generation_of(sequence)
        text, parts = result.text, result.parts
        return Update(text, text[len(shown) :], text, result, result.logprobs, parts, parts.content)
    # Hold back half a character, and whatever may yet turn out to begin a stop string.
    committed = sequence.text()
    text = without_partial(committed.rstrip("\ufffd"), sequence.options.stop)
    logprobs = _logprobs(sequence, held_back=len(committed) - len(text))
    parts = _split(sequence, text, is_final=False)
    draft, content_draft = text, parts.content
    if drafts:
        draft = _draft(sequence, text)
        content_draft = _split(sequence, draft, is_final=True).content
    if sequence.options.response_format:
        text, draft = parts.content, content_draft
    return Update(text, text[len(shown) :], draft, None, logprobs, parts, content_draft)


def _split(sequence: Sequence, text: str, is_final: bool) -> ReplyParts:
    layout = sequence.request.layout
    return ReplyParts(content=text) if layout is None else layout.split(text, is_final)


def _logprobs(sequence: Sequence, held_back: int = 0) -> list[TokenLogprob] | None:
    """Return the committed tokens' entries, without those of the last `held_back` characters."""
    if sequence.options.logprobs is None:
        return None
    positions = range(sequence.num_prompt_tokens, sequence.num_committed)
    entries = [sequence.logprobs[x] for x in positions if x in sequence.logprobs]
    while entries and held_back > 0:
        # A part of a character is not counted, since it may be all of one or none.
        held_back -= len(entries.pop().token.replace("\ufffd", ""))
    return entries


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
