"""The built-in values of the option `sampler`. `docs/sampling.md` compares them."""

import dataclasses
from typing import Any

from mercury.engine.decoding import rules
from mercury.engine.decoding.autoregressive import Autoregressive
from mercury.engine.decoding.block import RuleDecoder
from mercury.engine.decoding.drafters import CombinedDrafter
from mercury.engine.decoding.entropy_bound import EntropyBound
from mercury.registry import register_class


def register_rule(name: str, rule: rules.Rule, **properties: Any) -> None:
    """Register block decoding with `rule` as a sampler. `properties` are those of `Sampler`."""
    attributes = {"name": name, "rule": staticmethod(rule), "__module__": rule.__module__}
    register_class(dataclasses.dataclass(type(name, (RuleDecoder,), attributes | properties)))


# Only this rule can finish a block early, so it alone can spare a pass of a few for review.
register_rule("threshold", rules.above_threshold, uses_threshold=True, min_passes_before_review=1)
register_rule("confidence", rules.most_confident)
register_rule("entropy", rules.lowest_entropy)
register_rule("first_hitting", rules.in_random_order)
register_rule("euler", rules.euler_step, ancestral=True)
register_rule("analytic", rules.analytic_step, ancestral=True)
register_class(EntropyBound)
register_class(Autoregressive)
register_class(CombinedDrafter)
