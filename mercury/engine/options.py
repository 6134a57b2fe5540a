"""The decoding options. Each is declared here once, with its type, range, default and help text.

Python, the command line, `--help` and the server all read this declaration. The module does not
import PyTorch, so that `--help` stays quick. `resolve.py` applies a checkpoint's defaults.
"""

import dataclasses
from typing import Annotated, Any, Literal

from mercury.registry import plugin_options
from mercury.schema import (
    Checked,
    Count,
    Index,
    NonNegative,
    Option,
    Range,
    Seed,
    option,
    options_of,
)

TemperatureSchedule = Literal["constant", "linear", "learned"]
CacheMode = Literal["exact", "none", "prefix", "dual"]
DraftLookup = Literal["own", "shared", "none"]
DraftTokens = Annotated[int, Range(0, 63)]
TopP = Annotated[float, Range(0, 1, "(]")]
Probability = Annotated[float, Range(0, 1)]
Penalty = Annotated[float, Range(-2, 2)]
Bias = Annotated[float, Range(-100, 100)]
TopK = Annotated[int, Range(-1)]
TopLogprobs = Annotated[int, Range(0, 20)]

STOPPING_OPTIONS = "stable_passes", "stop_entropy"
ENTROPY_BOUND_OPTIONS = "entropy_bound", "final_temperature_ratio", *STOPPING_OPTIONS
PENALTY_OPTIONS = "repetition_penalty", "presence_penalty", "frequency_penalty"
TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
# These are the options that the first release lacked. Results name them only when they are set.
LATER_OPTIONS = (
    *PENALTY_OPTIONS,
    *TOOL_OPTIONS,
    *("top_k", "min_p", "min_tokens", "logit_bias", "logprobs", "max_reasoning_tokens"),
    *ENTROPY_BOUND_OPTIONS,
    *("chat_template_kwargs", "draft_tokens", "draft_lookup"),
    *("editing_threshold", "max_post_steps", "sub_block_size", "causal_first_token"),
    *("template", "guidance"),
)


@dataclasses.dataclass(frozen=True)
class Options(Checked):
    """How one request is decoded, once the checkpoint's defaults have been filled in."""

    sampler: str = option(
        help="threshold, confidence, entropy, entropy_bound, first_hitting, euler, analytic,"
        " autoregressive or verified"
    )
    refinement_steps: Count = option(4, "the most forward passes that a block may take")
    temperature: NonNegative = option(0.7, "0 is greedy")
    temperature_schedule: TemperatureSchedule = option(
        "constant", "over a block's passes: constant, linear, or learned by mercury calibrate"
    )
    top_p: TopP = option(0.95, "the mass of the likeliest tokens that may be drawn")
    top_k: TopK = option(0, "only this many of the likeliest tokens may be drawn; 0 is all")
    min_p: Probability = option(
        0.0, "a token below this fraction of the likeliest one's probability is not drawn"
    )
    repetition_penalty: Annotated[float, Range(0.01, 100)] = option(
        1.0, "divides the logit of a token that is in the prompt or the reply already"
    )
    presence_penalty: Penalty = option(0.0, "is taken from the logit of a token in the reply")
    frequency_penalty: Penalty = option(0.0, "is taken from a logit for each use in the reply")
    logit_bias: dict[Any, Bias] | None = option(
        None, "is added to the logits of token ids, such as '{50256: -100}'"
    )
    threshold: Probability = option(0.9, "sampler=threshold unmasks every token this confident")
    revision: Probability = option(
        0.0, "replace a token whose causal probability is below this fraction of the best token's"
    )
    entropy_bound: NonNegative = option(
        0.1, "nats that the tokens of one pass of sampler=entropy_bound may have, beyond the last's"
    )
    final_temperature_ratio: Probability = option(
        1.0, "sampler=entropy_bound cools towards this share of the temperature within a block"
    )
    stable_passes: Index = option(
        1, "under uniform noise, a block may end once its likeliest tokens repeat this often"
    )
    stop_entropy: NonNegative = option(0.005, "such a block also needs a mean entropy below this")
    editing_threshold: Probability | None = option(
        None, "replace a block's visible token by any other that is more confident than this"
    )
    max_post_steps: Index = option(16, "the most passes that edit a block once it has no masks")
    sub_block_size: Count | None = option(
        None, "unmask a block in parts of this many tokens, from left to right"
    )
    causal_first_token: bool = option(
        False, "the clean stream predicts a block's first token, in a pass of its own"
    )
    draft_tokens: DraftTokens | None = option(
        None, "tokens that sampler=verified drafts for each pass; null follows the load"
    )
    draft_lookup: DraftLookup = option(
        "own", "the text in which sampler=verified looks for drafts: own, shared or none"
    )
    max_tokens: Count = option(256, "the most tokens in a reply")
    min_tokens: Index = option(0, "no end token or stop string ends a reply before this many")
    max_reasoning_tokens: Index | None = option(None, "reasoning is closed after this many tokens")
    logprobs: TopLogprobs | None = option(
        None, "report each token's log-probability, and those of this many likeliest tokens"
    )
    block_size: Count | None = option(None, "tokens that are refined together; null is as trained")
    seed: Seed | None = option(None, "with the prompt, it fixes the reply")
    stop: tuple[str, ...] = option((), "text that ends a reply, or a list of such")
    ignore_eos: bool = option(False, "true runs on to max_tokens")
    # Text or token ids, which `LanguageModel.request` checks.
    suffix: object = option(None, "text after the reply, for models that fill a gap")
    # A list of texts, lists of token ids and numbers, which `engine/template.py` checks.
    template: object = option(
        None, 'the reply with gaps, each a number of tokens, such as \'["The ", 3, " sat."]\''
    )
    guidance: NonNegative = option(
        1.0, "classifier-free guidance: the factor on what the prompt adds to the logits; 1 is off"
    )
    cache: CacheMode = option(
        "exact", "exact or none; for whole-sequence models none, prefix or dual"
    )
    response_format: dict[str, Any] | None = option(
        None, "json_object, a JSON schema, or a file that holds one"
    )
    tools: list[dict[str, Any]] | None = option(
        None, "functions that the reply may call, in OpenAI's shape: JSON, or a file that holds it"
    )
    tool_choice: str | dict[str, Any] = option(
        "auto", "auto, required, none, or the function to call, in OpenAI's shape"
    )
    parallel_tool_calls: bool = option(True, "false allows only one call in a reply")
    chat_template_kwargs: dict[str, Any] | None = option(
        None, "variables for the chat template, such as '{enable_thinking: false}'"
    )
    # The values of the options that the sampler declares itself, as a plugin may.
    sampler_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def grammar_option(self) -> str | None:
        """The name of an option that holds the reply to a grammar, or None if there is none."""
        if self.response_format:
            return "response_format"
        if self.offers_tools:
            return "tools"
        return None if self.max_reasoning_tokens is None else "max_reasoning_tokens"

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    def to_dict(self) -> dict[str, Any]:
        """Return every option under the name that a user gives it."""
        values = dataclasses.asdict(self)
        sampler_options = values.pop("sampler_options")
        # The first release's results do not have these names, so they appear only when set.
        for name in LATER_OPTIONS:
            if values[name] in (BUILT_IN_OPTIONS[name].default, {}):
                del values[name]
        return values | sampler_options

    def for_sample(self, index: int) -> "Options":
        """Return the options of the `index`-th of several replies to one prompt."""
        return dataclasses.replace(self, seed=sample_seed(self.seed, index))


BUILT_IN_OPTIONS = {
    name: declared for name, declared in options_of(Options).items() if name != "sampler_options"
}


# With these, a draw depends on temperature and top-p alone, whatever a checkpoint's defaults are.
PLAIN_SAMPLING: dict[str, Any] = {"logit_bias": {}} | {
    name: BUILT_IN_OPTIONS[name].default
    for name in (*PENALTY_OPTIONS, "top_k", "min_p", "min_tokens", "guidance")
}


def decoding_options() -> dict[str, Option]:
    """Return every option of `generate` by name: the built-in ones, and those of plugins."""
    return BUILT_IN_OPTIONS | plugin_options("sampler")


def sample_seed(seed: int | None, index: int) -> int:
    """Return the seed of the `index`-th of several replies to one prompt. The first has `seed`."""
    return ((seed or 0) + (index << 32)) % 2**64
