"""Make the engine's `Request` from a prompt and its options: the ids, the stops and the grammar."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from mercury.api.prompts import Encoder, Prompt
from mercury.checkpoint.config import CheckpointConfig
from mercury.engine.options import Options
from mercury.engine.request import GAP, PromptTooLongError, Request
from mercury.engine.template import Part, blind_gap_warning
from mercury.errors import MercuryError, errors_prefixed
from mercury.text import reasoning
from mercury.text.grammar import Grammars
from mercury.text.reply_parts import ReplyLayout
from mercury.text.tokenizer import Tokenizer
from mercury.text.tools import Tool, chosen_name

_ENDING_TOKENS = 24  # A tag at the end of a prompt lies within this many tokens.


class RequestMaker:
    """Makes the requests of one tokenizer and vocabulary, whose grammars it caches."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size

    def make(
        self, config: CheckpointConfig, prompt: Prompt, options: Options, plain: bool
    ) -> Request:
        """Return the request. With `plain`, a text is continued and not wrapped in a chat."""
        variables: Mapping[str, Any] = options.chat_template_kwargs or {}
        if options.offers_tools:
            variables = {**variables, "tools": options.tools}
        encoder = Encoder(config, self.tokenizer, variables, refuses_long_texts=True)
        is_chat = encoder.is_chat(prompt, plain) and not (
            options.suffix is not None and config.fill_in
        )
        if options.offers_tools and not is_chat:
            raise MercuryError("tools needs a prompt of chat messages")
        for token in options.logit_bias or ():
            if int(token) >= self._vocab_size:
                raise MercuryError(f"logit_bias takes ids below {self._vocab_size}, got {token}")
        # Decoded text has no special tokens, so a stop string that is one is looked for by id.
        specials = (encoder.require_tokenizer().special_id(stop) for stop in options.stop)
        ids, suffix = encoder.prompt_and_suffix(prompt, options.suffix, plain)
        end_ids = () if options.ignore_eos else config.end_token_ids
        end_ids = (*end_ids, *(token for token in specials if token is not None))
        request = Request(ids, options, suffix, end_ids)
        request.room(config.model.context_length)  # refused now, before any work is done
        if options.template is not None:
            request = _with_template(request, encoder)
        if self.tokenizer is None and options.grammar_option is None:
            return request
        return self._with_text(request, encoder.require_tokenizer(), is_chat)

    def _with_text(self, request: Request, tokenizer: Tokenizer, is_chat: bool) -> Request:
        """Add what the engine needs to read the reply as text, and to hold it to a grammar."""
        options = request.options
        layout = layout_of(tokenizer, request.prompt, options, is_chat)
        calls = layout.calls if layout else None
        grammar, reasoning_end = None, []
        if options.grammar_option:
            several = options.parallel_tool_calls and chosen_name(options.tool_choice) is None
            grammar = self._grammars.start(
                options.response_format if _may_answer(options) else None,
                layout,
                _callable_tools(options),
                several,
            )
            if layout and layout.reasoning_tags:
                closing = layout.reasoning_tags[1]
                reasoning_end = tokenizer.encode_continuation(closing, is_rendered=True)
        return dataclasses.replace(
            request,
            decode=tokenizer.decoder_after(request.prompt, "".join(filter(None, calls or ()))),
            token_text=tokenizer.token_text,
            grammar=grammar,
            layout=layout,
            reasoning_end=reasoning_end,
        )

    @functools.cached_property
    def _grammars(self) -> Grammars:
        assert self.tokenizer is not None
        return Grammars(self.tokenizer, self._vocab_size)


def _with_template(request: Request, encoder: Encoder) -> Request:
    """Return `request` with its template in tokens. The reply has exactly that length."""
    options, config = request.options, encoder.config
    room = request.room(config.model.context_length)
    tokens: list[int] = []
    for part in cast(list[Part], options.template):
        with errors_prefixed("template"):
            tokens += [GAP] * min(part, room + 1) if isinstance(part, int) else encoder.reply(part)
        if len(tokens) > room:
            raise PromptTooLongError(
                f"template is too long: after the prompt, the context has room for {room} tokens"
            )
    if len(tokens) > options.max_tokens:
        raise MercuryError(
            f"template has {len(tokens)} tokens, and max_tokens is {options.max_tokens}"
        )
    request = dataclasses.replace(
        request,
        options=dataclasses.replace(options, max_tokens=len(tokens)),
        template=tokens,
        end_ids=(),
        banned=request.end_ids,
    )
    return dataclasses.replace(request, warning=blind_gap_warning(request, config.diffusion))


def layout_of(
    tokenizer: Tokenizer, prompt: Sequence[int], options: Options, is_chat: bool
) -> ReplyLayout | None:
    """Return the parts that the reply may have, or None if it is only a text's continuation."""
    if not is_chat and options.grammar_option is None:
        return None
    ending = "".join(map(tokenizer.token_text, prompt[-_ENDING_TOKENS:])).rstrip()
    opened = next((tags for tags in reasoning.TAG_PAIRS if ending.endswith(tags[0])), None)
    has_budget = options.max_reasoning_tokens is not None
    has_free_content = not options.response_format and _may_answer(options)
    # Where a schema or a call must follow, only a model that is known to reason may do so first.
    is_reasoning_model = is_chat and tokenizer.reasoning_tags is not None
    may_reason = has_free_content or has_budget or is_reasoning_model
    tags = opened
    if tags is None and may_reason and not reasoning.closes_reasoning(ending):
        tags = tokenizer.reasoning_tags or reasoning.TAG_PAIRS[0]
    calls = tokenizer.template.call_format if options.offers_tools else None
    if calls and not calls.has_tag and options.response_format and _may_answer(options):
        raise MercuryError(
            "tools cannot go with response_format here, since this model's calls are bare JSON"
        )
    return ReplyLayout(tags, opened is not None, calls, has_free_content)


def _may_answer(options: Options) -> bool:
    """Return whether the reply may do without a call."""
    return options.tool_choice in ("auto", "none")


def _callable_tools(options: Options) -> list[Tool]:
    name = chosen_name(options.tool_choice)
    offered = (options.tools or []) if options.offers_tools else []
    return [tool for tool in offered if name in (None, tool["function"]["name"])]
