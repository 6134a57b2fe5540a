"""The request bodies of OpenAI's and Inception's API, as pydantic models.

The models declare the API's own parameters. The decoding options are not repeated here: they are
the extra fields of a body, known by `engine/options.py` and checked when the model resolves them.
To support a new parameter, declare it on a model and remove it from `_UNSUPPORTED`.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from mercury.api.prompts import Prompt, RenderedText
from mercury.engine.options import TopLogprobs, decoding_options
from mercury.errors import MercuryError, first_line, unknown
from mercury.registry import plugin_options
from mercury.schema import Count, Index, check, without_none
from mercury.validation import STRICT, explain, refused, require_choice

# The `refinement_steps` that each `reasoning_effort` stands for.
REFINEMENT_STEPS = {
    **dict.fromkeys(["none", "minimal", "instant"], 1),
    **{"low": 2, "medium": 4, "high": 16, "xhigh": 32},
}
# The role in a chat template for each role in the API.
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "function": "tool"},
}
# Parameters that are not supported, each with the values that turn its feature off. Those values
# are accepted, because many programs always send them.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["echo", "store", "realtime", "nextEdit"], (False,)),
    **dict.fromkeys(["reasoning_summary", "reasoning_summary_wait"], (False,)),
    **dict.fromkeys(["audio", "web_search_options"], ()),
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
# Labels, and hints that a server is free to ignore. They are accepted with any value.
_HINTS = {"metadata", "verbosity", "prediction", "service_tier", "prompt_cache_retention"}
_GREEDY_TOP_P = 1e-9  # So small that only the likeliest token is kept.
_MAX_QUOTED_LENGTH = 80  # Of a client's own text in an error message.


def read_json_object(text: bytes | str, what: str = "the body") -> dict[str, Any]:
    """Return the parameters in `text`. A null is left out, as if it had not been given."""
    try:
        values = json.loads(text)
        # Python's parser lets through NaN and lone surrogates, which this refuses.
        json.dumps(values, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError as error:
        raise MercuryError(f"{what} is nested too deeply") from error
    except ValueError as error:
        raise MercuryError(f"{what} is not valid JSON: {first_line(error)}") from error
    if not isinstance(values, dict):
        raise MercuryError(f"{what} must be a JSON object")
    # Inception's client sends its `extra_params` under this name, and not at the top level.
    extra = check("extra_body", values.pop("extra_body", None), dict | None) or {}
    return without_none(values | extra)


def _one_of(choices: Mapping[str, Any]) -> AfterValidator:
    return AfterValidator(lambda value: require_choice(tuple(choices), value))


def _refuse_unless_empty(value: Any) -> Any:
    if value:
        raise refused("is not supported")
    return value


class _NestedObject(pydantic.BaseModel):
    """An object within a body. A field that it does not declare must be null, false or empty."""

    model_config = STRICT | {"extra": "allow"}
    __pydantic_extra__: dict[str, Annotated[Any, AfterValidator(_refuse_unless_empty)]] = Field(
        init=False
    )


class TextPart(pydantic.BaseModel):
    """One part of a message whose content is a list."""

    model_config = STRICT
    type: Literal["text"]
    text: str


def _refuse_other_parts(parts: list[Any]) -> list[Any]:
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise refused("may hold only parts of type text")
    return parts


# A discriminator picks the member of a union, so an error is about that member alone. pydantic
# puts the member's tag in the error's path, and `_parameter_name` leaves out those listed here.
_UNION_TAGS = ("<text>", "<parts>")
Content = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[TextPart], BeforeValidator(_refuse_other_parts), Tag("<parts>")],
    Discriminator(lambda content: "<parts>" if isinstance(content, list) else "<text>"),
]


class PastFunction(pydantic.BaseModel):
    """The function of a `PastCall`. Clients add fields of their own to it, which are ignored."""

    model_config = STRICT | {"extra": "ignore"}
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(pydantic.BaseModel):
    """A call that the model made in an earlier turn."""

    model_config = STRICT | {"extra": "ignore"}
    id: str | None = None
    function: PastFunction


class ChatMessage(_NestedObject):
    """One turn of a chat."""

    role: Annotated[str, _one_of(_ROLES)]
    content: Content
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Some servers give the reasoning this name.
    parsed: Any = None  # The clients' `parse` adds this copy of the content to a reply.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _let_a_reply_be_empty(cls, values: Any) -> Any:
        is_reply = isinstance(values, dict) and values.get("role") == "assistant"
        return values | {"content": ""} if is_reply and values.get("content") is None else values

    def for_template(self) -> dict[str, Any]:
        """Return the message as `lm.generate` takes it."""
        if isinstance(self.content, str):
            text = self.content
        else:
            text = "\n".join(part.text for part in self.content)
        calls = [call.model_dump(exclude_none=True) for call in self.tool_calls or ()]
        return without_none(
            {
                "role": _ROLES[self.role],
                "content": text,
                "name": self.name,
                "tool_calls": calls or None,
                "tool_call_id": self.tool_call_id,
                "reasoning_content": self.reasoning_content or self.reasoning,
            }
        )


class StreamOptions(_NestedObject):
    """What a stream should send besides its text."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's. The usage still comes once, at the end.


class Body(pydantic.BaseModel):
    """The JSON object that a client sends. A subclass declares one route's parameters as fields."""

    model_config = STRICT

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate the result of `read_json_object`, or raise a one-line `MercuryError`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as failure:
            errors = failure.errors()
        # An unsupported feature is the likely cause of a wrong type beside it. For example, a
        # message with `audio` has a null `content`.
        unsupported = [error for error in errors if error["type"] in ("refused", "unknown_choice")]
        error = (unsupported or errors)[0]
        raise explain(_parameter_name(error["loc"]), error)


class SamplingParameters(Body):
    """The parameters that say how to decode. A Triton request has these alone."""

    model_config = STRICT | {"extra": "allow"}
    max_completion_tokens: Count | None = None
    reasoning_effort: Annotated[str, _one_of(REFINEMENT_STEPS)] | None = None
    top_logprobs: TopLogprobs = 0

    @pydantic.model_validator(mode="after")
    def _check_extra_fields(self) -> Self:
        options = decoding_options()
        for name, value in (self.model_extra or {}).items():
            if name in options or name in _HINTS:
                continue
            if name not in _UNSUPPORTED:
                known = [*options, *type(self).model_fields]
                raise unknown("parameter", name[:_MAX_QUOTED_LENGTH], known)
            if not any(_json_equal(value, off) for off in _UNSUPPORTED[name]):
                raise MercuryError(f"{name} is not supported")
        return self

    def options(self) -> dict[str, Any]:
        """Return the decoding options that the client set, as `lm.generate` takes them."""
        names = decoding_options()
        options = {name: value for name, value in (self.model_extra or {}).items() if name in names}
        if self.max_completion_tokens is not None:  # In both APIs it overrides `max_tokens`.
            options["max_tokens"] = self.max_completion_tokens
        if self.reasoning_effort is not None:
            if "refinement_steps" in options:
                raise MercuryError("reasoning_effort sets refinement_steps; give only one")
            options["refinement_steps"] = REFINEMENT_STEPS[self.reasoning_effort]
        # A chat asks with `logprobs: true` and `top_logprobs`, and a completion with a number.
        if isinstance(options.get("logprobs"), bool) and options.pop("logprobs"):
            options["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise MercuryError("top_logprobs needs logprobs to be true")
        if "suffix" in options:
            options["suffix"] = _text_or_token_ids("suffix", options["suffix"])
        if _json_equal(options.get("top_p"), 0):  # OpenAI allows it, and it means greedy decoding.
            options["top_p"] = _GREEDY_TOP_P
        seed = options.get("seed")
        if isinstance(seed, int) and -(2**63) <= seed < 0:  # OpenAI's seed is a signed integer.
            options["seed"] = seed + 2**64
        return options


class GenerationBody(SamplingParameters):
    """The parameters that every route which generates text shares."""

    n: Count = 1  # The number of replies to each prompt.
    stream: bool = False
    diffusing: bool = False  # Each chunk holds the whole draft, and not only new text.
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    # These labels have no effect on a reply.
    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_stream_parameters(self) -> Self:
        if self.diffusing and not self.stream:
            raise MercuryError("diffusing needs stream to be true")
        if self.stream_options.include_usage and not self.stream:
            raise MercuryError("stream_options needs stream to be true")
        return self

    def prompts(self) -> list[Prompt]:
        """Return the prompts, as `lm.generate` takes them."""
        raise NotImplementedError


class ChatCompletionBody(GenerationBody):
    """The body of `POST /v1/chat/completions`."""

    messages: list[ChatMessage]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_route(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "suffix" in values:
            raise MercuryError("suffix goes with a prompt; use /v1/fim/completions")
        if not isinstance(values.get("messages"), list) or not values["messages"]:
            raise MercuryError("messages must be a list with at least one message")
        return values

    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]


class EditBody(ChatCompletionBody):
    """The body of `POST /v1/edit/completions`, which is a chat of one message from the user."""

    @pydantic.model_validator(mode="after")
    def _check_edit(self) -> Self:
        if [message.role for message in self.messages] != ["user"]:
            raise MercuryError("messages must be one message from the user, for an edit")
        if self.stream:
            raise MercuryError("stream is not supported for an edit")
        return self


class CompletionBody(GenerationBody):
    """The body of `POST /v1/completions`. Its prompt is text or token ids, or a list of either."""

    prompt: list[str | list[int]]
    echo: bool = False  # A choice begins with its prompt.

    @property
    def only_echoes(self) -> bool:
        """Whether the client wants the prompt back, and no reply to it."""
        return self.echo and _json_equal((self.model_extra or {}).get("max_tokens"), 0)

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.echo and (self.stream or "suffix" in options):
            raise MercuryError("echo cannot go with stream or with suffix")
        if self.only_echoes:  # The engine writes one token, which the response leaves out.
            return options | {"max_tokens": 1}
        if self.echo and "logprobs" in options and options.get("max_tokens") == 1:
            # This is how lm-eval scores a text. It drops the last entry, so there must be one more.
            return {"min_tokens": 1, **options}
        return options

    @pydantic.field_validator("prompt", mode="plain")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> list[str | list[int]]:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return [_text_or_token_ids("prompt", one) for one in (prompt if is_batch else [prompt])]

    def prompts(self) -> list[Prompt]:
        if "suffix" in self.options():  # The text around a gap is a user's file, and stays text.
            return list(self.prompt)
        return [RenderedText(one) if isinstance(one, str) else one for one in self.prompt]


class FillInBody(CompletionBody):
    """The body of `POST /v1/fim/completions`, where a missing `suffix` is an empty one."""

    def options(self) -> dict[str, Any]:
        if self.echo:
            raise MercuryError("echo is not supported for filling in the middle")
        return {"suffix": "", **super().options()}


def refuse_conflicting_options() -> None:
    """Refuse a plugin's decoding option that no client could set, since the API has its name."""
    parameters = {*ChatCompletionBody.model_fields, *CompletionBody.model_fields, "extra_body"}
    if conflicts := parameters.intersection(plugin_options("sampler")):
        raise MercuryError(
            f"a plugin sampler has an option '{min(conflicts)}', and the server's API already uses"
            " that name; rename the plugin's option"
        )


def _parameter_name(location: tuple[int | str, ...]) -> str:
    """Return pydantic's path to a value as a client would write it, such as messages[0].role."""
    name = ""
    for step in location:
        if isinstance(step, int):
            name += f"[{step}]"
        elif step not in _UNION_TAGS:
            name += f".{step}"
    return name.removeprefix(".")


def _json_equal(value: Any, other: Any) -> bool:
    """In Python 0 equals False, but in JSON they differ."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _text_or_token_ids(name: str, value: Any) -> str | list[int]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise MercuryError(f"{name} must be text or a list of token ids")
    return check(f"a token of {name}", value, list[Index])
