"""Turn a user's decoding options and a checkpoint's defaults into the options of a request.

An option that the user chose takes effect on the model at hand, or is refused by name. A default
that does not suit the chosen sampler is dropped, since a checkpoint has one set for all samplers.
The exception is `refinement_steps`. Autoregressive and speculative decoding accept and ignore it,
so that one sweep can include the baseline.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding import SAMPLERS
from mercury.engine.decoding.base import Sampler
from mercury.engine.decoding.speculative import Drafter
from mercury.engine.options import (
    BUILT_IN_OPTIONS,
    ENTROPY_BOUND_OPTIONS,
    STOPPING_OPTIONS,
    CacheMode,
    Options,
    decoding_options,
)
from mercury.engine.template import check_template, has_text_after_a_gap
from mercury.errors import MercuryError, unknown
from mercury.schema import build, options_of, without_none
from mercury.text.grammar import check_format
from mercury.text.tools import check_choice, check_tools

_LOAD_OPTIONS = "kv_cache", "kv_budget", "quantize", "device", "dtype", "draft_model"
_APPROXIMATE_CACHES = "prefix", "dual"
_NO_LIMIT = 2**31  # A template sets its own length.


def resolve_options(
    diffusion: DiffusionConfig,
    defaults: Mapping[str, Any],
    chosen: Mapping[str, Any],
    kv_cache: str = "full",
    fills_in: bool = False,
) -> Options:
    """Return what the user has `chosen`, over a checkpoint's `defaults`. None means not chosen.

    `kv_cache` is the precision of the KV cache, and `fills_in` is whether the model was trained
    to fill in the middle.
    """
    _check_names(chosen)
    chosen = without_none(chosen)
    options = _merge({"sampler": _default_sampler(diffusion), **defaults}, chosen)
    sampler = SAMPLERS[options.sampler]
    sampler.check_model(diffusion)
    full_attention = diffusion.objective.whole_sequence and sampler.uses_noisy_stream

    options = _resolve_grammar(options, chosen, sampler)
    options = _resolve_template(options, chosen, sampler)
    options = _resolve_guidance(options, chosen, sampler, diffusion)
    options = _resolve_logit_options(options, chosen)
    options = _resolve_schedule(options, chosen, sampler, diffusion)
    options = _resolve_revision(options, chosen, sampler, diffusion.can_verify, kv_cache)
    options = _resolve_block_passes(options, chosen, sampler, diffusion)
    block_size = _block_size(options, chosen, sampler, diffusion, full_attention)
    has_suffix = options.suffix is not None and not (
        isinstance(options.suffix, str) and options.suffix == ""
    )
    if has_suffix and not (full_attention or fills_in):
        raise MercuryError(
            "suffix needs diffusion on a whole-sequence model, or one trained with data.fim_share"
        )
    cache = _cache_mode(diffusion, options, chosen, kv_cache, full_attention)
    if "" in options.stop:
        raise MercuryError("stop must not be empty text")
    return dataclasses.replace(options, block_size=block_size, cache=cache)


def _check_names(chosen: Mapping[str, Any]) -> None:
    for name in chosen:
        if name in _LOAD_OPTIONS:
            raise MercuryError(f"{name} is an option of mercury.load")
        if name not in BUILT_IN_OPTIONS and name not in decoding_options():
            raise unknown("option", name, decoding_options())


def _default_sampler(diffusion: DiffusionConfig) -> str:
    if not diffusion.denoises:
        return "autoregressive"
    return "threshold" if diffusion.noise == "absorbing" else "analytic"


def _merge(defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> Options:
    """Return the options with their types checked, and the sampler's own options set apart."""
    values = {**defaults, **chosen}
    values["response_format"] = check_format(values.get("response_format"))
    built_in = {name: value for name, value in values.items() if name in BUILT_IN_OPTIONS}
    options = build(Options, built_in)
    if options.sampler not in SAMPLERS:
        raise unknown("sampler", options.sampler, SAMPLERS)

    sampler = SAMPLERS[options.sampler]
    declared = options_of(sampler)
    for name in values:
        if name in built_in or name in declared:
            continue
        if name in chosen:
            raise MercuryError(f"{name} has no effect with sampler={options.sampler}")
        # A default may belong to the checkpoint's own sampler, whose plugin need not be here.
        if name not in decoding_options() and defaults["sampler"] in SAMPLERS:
            raise unknown("option", name, decoding_options())
    if not declared:
        return options
    checked = build(sampler, {name: values[name] for name in declared if name in values})
    sampler_options = {name: getattr(checked, name) for name in declared}
    return dataclasses.replace(options, sampler_options=sampler_options)


def _resolve_grammar(
    options: Options, chosen: Mapping[str, Any], sampler: type[Sampler]
) -> Options:
    """Check the tools, and the options that could take a reply out of its grammar."""
    options = dataclasses.replace(options, tools=check_tools(options.tools))
    check_choice(options.tool_choice, options.tools)
    cause = options.grammar_option
    if cause is None:
        return options
    if not sampler.follows_grammar:
        article = "a " if options.response_format else ""
        raise MercuryError(f"sampler={sampler.name} cannot follow {article}{cause}")
    # A stop string applies only to free content, of which JSON has none.
    stop = ["stop"] if options.response_format else []
    # After a call, only the end token stands in the way of another.
    min_tokens = ["min_tokens"] if options.offers_tools else []
    for name in (*stop, *min_tokens, "ignore_eos", "revision"):
        if name in chosen and getattr(options, name):
            raise MercuryError(f"{name} cannot go with {cause}")
        options = dataclasses.replace(options, **{name: BUILT_IN_OPTIONS[name].default})
    return options


def _resolve_template(
    options: Options, chosen: Mapping[str, Any], sampler: type[Sampler]
) -> Options:
    """Check the template, and turn off whatever could change or cut what it gives."""
    if options.template is None:
        return options
    parts = check_template(options.template)
    if sampler.matches_autoregressive and has_text_after_a_gap(parts):
        raise MercuryError(
            f"template gives text after a gap, which sampler={sampler.name} cannot see; that takes"
            " a diffusion sampler, on a model with a noisy stream"
        )
    if not sampler.takes_template:
        raise MercuryError(f"template cannot go with sampler={sampler.name}")
    if options.grammar_option:
        raise MercuryError(f"template cannot go with {options.grammar_option}")
    for name in ("stop", "revision", "min_tokens"):
        options = _kept_if(False, name, "a reply with no template", options, chosen)
    max_tokens = options.max_tokens if "max_tokens" in chosen else _NO_LIMIT
    return dataclasses.replace(options, template=parts, max_tokens=max_tokens)


def _resolve_guidance(
    options: Options, chosen: Mapping[str, Any], sampler: type[Sampler], diffusion: DiffusionConfig
) -> Options:
    has_mask = diffusion.mask_token_id is not None
    options = _kept_if(has_mask, "guidance", "a model with a mask token", options, chosen)
    drafts = issubclass(sampler, Drafter)
    return _kept_if(not drafts, "guidance", "a sampler that does not draft", options, chosen)


def _resolve_logit_options(options: Options, chosen: Mapping[str, Any]) -> Options:
    """Check `min_tokens`, and give `logit_bias` the keys that JSON would: token ids as text."""
    if options.min_tokens > options.max_tokens and {"min_tokens", "max_tokens"} <= chosen.keys():
        raise MercuryError(f"min_tokens must be at most max_tokens, which is {options.max_tokens}")
    if not options.logit_bias:
        return options
    for token in options.logit_bias:
        if not re.fullmatch(r"[0-9]{1,9}", str(token)):
            raise MercuryError(f"logit_bias takes token ids as its keys, got {token!r:.40}")
    biases = {str(int(token)): bias for token, bias in options.logit_bias.items()}
    return dataclasses.replace(options, logit_bias=biases)


def _resolve_schedule(
    options: Options, chosen: Mapping[str, Any], sampler: type[Sampler], diffusion: DiffusionConfig
) -> Options:
    """Check the options that shape a sampler's passes, which not every sampler has."""
    ignored = sampler.ignored_options()
    for name in ("threshold", "draft_tokens", "draft_lookup", *ENTROPY_BOUND_OPTIONS):
        if name in chosen and name in ignored:
            raise MercuryError(f"{name} has no effect with sampler={sampler.name}")
    has_no_schedule = "temperature_schedule" in ignored
    if has_no_schedule and chosen.get("temperature_schedule", "constant") != "constant":
        raise MercuryError(f"temperature_schedule has no effect with sampler={sampler.name}")
    if options.temperature_schedule == "learned" and diffusion.temperature_weights is None:
        raise MercuryError(
            "temperature_schedule=learned needs a checkpoint that `mercury calibrate` has fitted"
        )
    if has_no_schedule and options.temperature_schedule != "constant":
        return dataclasses.replace(options, temperature_schedule="constant")
    return options


def _resolve_revision(
    options: Options,
    chosen: Mapping[str, Any],
    sampler: type[Sampler],
    model_can_verify: bool,
    kv_cache: str,
) -> Options:
    if not options.revision:
        return options
    is_possible = sampler.can_be_revised() and model_can_verify and kv_cache == "full"
    if "revision" not in chosen:
        return options if is_possible else dataclasses.replace(options, revision=0.0)
    if not is_possible:
        raise MercuryError(
            "revision needs a model with masked blocks and a next-token loss, kv_cache=full, and"
            " a sampler that unmasks blocks, such as threshold or confidence"
        )
    if options.refinement_steps <= sampler.min_passes_before_review:
        raise MercuryError(
            f"revision needs a pass to spare: with sampler={sampler.name}, refinement_steps above"
            f" {sampler.min_passes_before_review}"
        )
    return options


def _resolve_block_passes(
    options: Options, chosen: Mapping[str, Any], sampler: type[Sampler], diffusion: DiffusionConfig
) -> Options:
    """Check the options with which some families' authors order the passes of a block."""
    is_uniform = diffusion.noise == "uniform"
    for name in STOPPING_OPTIONS:
        options = _kept_if(is_uniform, name, "a model with uniform noise", options, chosen)
    is_plain = sampler.can_be_revised() and not is_uniform
    plain_samplers = "a sampler that unmasks blocks, such as threshold or confidence"
    if diffusion.logit_shift and diffusion.block_causal:
        # No row of the block predicts its first token.
        if not is_plain or chosen.get("causal_first_token") is False:
            raise MercuryError(f"this model needs causal_first_token=true, and {plain_samplers}")
        options = dataclasses.replace(options, causal_first_token=True)
    elif options.causal_first_token:
        can_predict = is_plain and diffusion.can_verify and not options.revision
        needs = f"a next-token loss, no revision, and {plain_samplers}"
        options = _kept_if(can_predict, "causal_first_token", needs, options, chosen)
    options = _kept_if(is_plain, "sub_block_size", plain_samplers, options, chosen)
    conflicts = options.revision, options.grammar_option, options.causal_first_token
    can_edit = is_plain and not diffusion.logit_shift and not any(conflicts)
    grammar = options.grammar_option or "response_format"
    needs = f"{plain_samplers}, with no logit shift, revision, causal_first_token or {grammar}"
    options = _kept_if(can_edit, "editing_threshold", needs, options, chosen)
    edits = options.editing_threshold is not None
    return _kept_if(edits, "max_post_steps", "editing_threshold", options, chosen)


def _kept_if(
    is_possible: bool, name: str, needs: str, options: Options, chosen: Mapping[str, Any]
) -> Options:
    """Refuse an option that cannot take effect if the user chose it, and else turn it off."""
    off = BUILT_IN_OPTIONS[name].default
    if is_possible or getattr(options, name) == off:
        return options
    if name in chosen:
        raise MercuryError(f"{name} needs {needs}")
    return dataclasses.replace(options, **{name: off})


def _block_size(
    options: Options,
    chosen: Mapping[str, Any],
    sampler: type[Sampler],
    diffusion: DiffusionConfig,
    full_attention: bool,
) -> int | None:
    """Return the size of a block. None makes a whole-sequence model's canvas one block."""
    if "block_size" in sampler.ignored_options():
        if "block_size" in chosen:
            raise MercuryError(f"block_size has no effect with sampler={sampler.name}")
        return 1
    if not full_attention:
        return options.block_size or diffusion.block_size
    if "block_size" in chosen and diffusion.noise == "uniform":
        raise MercuryError(
            "block_size cannot cut a whole-sequence model with uniform noise into blocks"
        )
    return options.block_size


def _cache_mode(
    diffusion: DiffusionConfig,
    options: Options,
    chosen: Mapping[str, Any],
    kv_cache: str,
    full_attention: bool,
) -> CacheMode:
    """Return the option `cache`. Under full attention every key depends on every token."""
    is_approximate = options.cache in _APPROXIMATE_CACHES
    if not full_attention:
        if is_approximate and "cache" in chosen:
            raise MercuryError(
                f"cache={options.cache} is for whole-sequence models; this one has an exact cache"
            )
        # A whole-sequence model's default is meant for its diffusion samplers.
        is_for_others = is_approximate or diffusion.objective.whole_sequence
        return "exact" if is_for_others and "cache" not in chosen else options.cache
    if chosen.get("cache") == "exact":
        raise MercuryError(
            "cache=exact is impossible for a whole-sequence model; use none, prefix or dual"
        )
    if kv_cache != "full" and not is_approximate:
        raise MercuryError(
            f"kv_cache={kv_cache} needs cache=prefix or cache=dual on a whole-sequence model"
        )
    return options.cache if is_approximate else "none"
