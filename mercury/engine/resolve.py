"""Decoding options. Each takes effect on the model at hand or is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.rules import LEAST_DRAFTING, RULES
from mercury.engine.options import Options, decoding_options
from mercury.errors import MercuryError, unknown
from mercury.schema import build, without_none
from mercury.text.grammar import check_format

_CONVERT = "use sampler=autoregressive, or train one from this with experiment=convert"
_BREAKS_JSON = {"stop": (), "ignore_eos": False, "revision": 0.0}


def resolve_options(
    diffusion: DiffusionConfig,
    defaults: Mapping[str, Any],
    chosen: Mapping[str, Any],
    kv_cache: str = "full",
    fills_in: bool = False,
) -> Options:
    """What the user has `chosen`, over a checkpoint's `defaults`. None is "not chosen"."""
    for name in chosen:
        if name in ("kv_cache", "kv_budget", "quantize", "device", "dtype"):
            raise MercuryError(f"{name} is an option of mercury.load")
        if name not in decoding_options():
            raise unknown("option", name, decoding_options())
    chosen = without_none(chosen)
    values = {"sampler": _default_sampler(diffusion), **defaults, **chosen}
    if json_only := check_format(values.get("response_format")):  # other defaults give way to it
        values |= {name: chosen.get(name, off) for name, off in _BREAKS_JSON.items()}
    options = build(Options, {**values, "response_format": json_only})
    if options.sampler not in RULES:
        raise unknown("sampler", options.sampler, RULES)
    rule = RULES[options.sampler]
    canvas = diffusion.objective.whole_sequence and not rule.causal
    has_suffix = not (
        options.suffix is None or (isinstance(options.suffix, str) and not options.suffix)
    )
    approximate = options.cache in ("prefix", "dual")
    sampler = f"sampler={options.sampler}"
    sequential = rule.sequential
    drafting = 1 if options.sampler == "threshold" else LEAST_DRAFTING  # it alone can end early
    revises = not (sequential or rule.ancestral) and diffusion.can_verify and kv_cache == "full"
    refusals = {
        f"{sampler} needs a model trained with the next-token loss": (
            sequential and not diffusion.predicts_next_token
        ),
        f"{sampler} needs a model trained with score entropy; {_CONVERT}": (
            not rule.causal and not diffusion.denoises
        ),
        f"{sampler} unmasks tokens, and uniform noise has no mask; use euler or analytic": (
            diffusion.noise == "uniform" and not (rule.causal or rule.ancestral)
        ),
        f"{sampler} needs a model trained on blocks": rule.checks and canvas,
        f"threshold has no effect with {sampler}": "threshold" in chosen
        and not rule.uses_threshold,
        f"temperature_schedule has no effect with {sampler}": (
            chosen.get("temperature_schedule", "constant") != "constant" and sequential
        ),
        "temperature_schedule=learned needs a checkpoint that `mercury calibrate` has fitted": (
            options.temperature_schedule == "learned" and diffusion.temperature_weights is None
        ),
        "revision needs a model with masked blocks and a next-token loss, kv_cache=full, and"
        " sampler=threshold, confidence or entropy": chosen.get("revision") and not revises,
        f"revision needs a pass to spare: with {sampler}, refinement_steps above {drafting}": (
            chosen.get("revision") and options.refinement_steps <= drafting
        ),
        f"block_size has no effect with {sampler}": "block_size" in chosen and rule.causal,
        "block_size cannot cut a whole-sequence model with uniform noise into blocks": (
            "block_size" in chosen and canvas and diffusion.noise == "uniform"
        ),
        "suffix needs diffusion on a whole-sequence model, or one trained with data.fim_share": (
            has_suffix and not (canvas or fills_in)
        ),
        "cache=exact is impossible for a whole-sequence model; use none, prefix or dual": (
            chosen.get("cache") == "exact" and canvas
        ),
        f"kv_cache={kv_cache} needs cache=prefix or cache=dual on a whole-sequence model": (
            kv_cache != "full" and canvas and not approximate
        ),
        f"cache={options.cache} is for whole-sequence models; this one has an exact cache": (
            approximate and not canvas and "cache" in chosen
        ),
        "stop must not be empty text": "" in options.stop,
        **{
            f"{name} cannot go with response_format": json_only and getattr(options, name)
            for name in _BREAKS_JSON
        },
    }
    for message, refused in refusals.items():
        if refused:
            raise MercuryError(message)
    if not revises:  # a checkpoint's defaults are for the samplers that they suit
        options = dataclasses.replace(options, revision=0.0)
    if sequential:
        options = dataclasses.replace(options, temperature_schedule="constant")
    if canvas:
        return options if approximate else dataclasses.replace(options, cache="none")
    size = 1 if rule.causal else options.block_size or diffusion.block_size
    cache = options.cache if "cache" in chosen else "exact"
    return dataclasses.replace(options, block_size=size, cache=cache)


def _default_sampler(diffusion: DiffusionConfig) -> str:
    if not diffusion.denoises:
        return "autoregressive"
    return "threshold" if diffusion.noise == "absorbing" else "analytic"
