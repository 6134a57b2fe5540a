"""The model families whose checkpoints Mercury loads, and the choice of one for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from mercury.checkpoint.families import converted, dit, gemma, llada, llama  # noqa: F401 (registered)
from mercury.checkpoint.families.family import FAMILIES, Family
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.errors import MercuryError, unknown
from mercury.schema import build, options_of, without_none

__all__ = ["FAMILIES", "Family", "SourceConfig", "check_family_options", "family_of"]


def family_of(source: SourceConfig, options: Mapping[str, Any]) -> Family:
    """Return the family of the checkpoint with this `config.json`, with its options set."""
    family = _by_architecture(source) or _by_model_type(source)
    check_family_options(options, family)
    return build(family, without_none(options))


def check_family_options(options: Mapping[str, Any], family: type[Family] | None) -> None:
    """Raise if `options` sets one that `family` lacks. An export has no family, and takes none."""
    accepted = {} if family is None else options_of(family)
    for name in without_none(options):
        if name in accepted:
            continue
        owners = [f"'{other.name}'" for other in FAMILIES.values() if name in options_of(other)]
        if not owners:
            raise unknown("option", name, accepted)
        actual = "is a Mercury export" if family is None else f"is of the family '{family.name}'"
        raise MercuryError(
            f"{name} is an option of the family {' or '.join(owners)}, and this checkpoint {actual}"
        )


def _by_architecture(source: SourceConfig) -> type[Family] | None:
    """Return the family that names one of the checkpoint's `architectures`, if there is one."""
    architectures = source.get("architectures")
    if not isinstance(architectures, list):
        return None
    matches = [
        family
        for family in FAMILIES.values()
        if any(name in architectures for name in family.architectures)
    ]
    if len(matches) > 1:
        raise MercuryError(
            f"the families '{matches[0].name}' and '{matches[1].name}' both claim its architecture"
        )
    return matches[0] if matches else None


def _by_model_type(source: SourceConfig) -> type[Family]:
    model_type = source.get("model_type")
    if not model_type and "graph" in source:  # SEDD's configs have no model_type.
        return dit.SEDD
    if not model_type:
        raise MercuryError("config.json has no model_type, and is not that of a Mercury export")
    for name, family in FAMILIES.items():
        if name.lower() == str(model_type).lower():
            return family
    raise MercuryError(
        f"unknown model family '{model_type}'; Mercury reads {', '.join(sorted(FAMILIES))},"
        " and those that MERCURY_PLUGINS adds"
    )
