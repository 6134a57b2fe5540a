"""Other projects' checkpoints. A family is a reading of its config and a table of tensor names."""

from mercury.checkpoint.families.dit import MDLM, SEDD
from mercury.checkpoint.families.family import Family, Settings
from mercury.checkpoint.families.llada import LLaDA, LLaDA2
from mercury.checkpoint.families.llama import SDAR, Dream, Llama, Qwen2, Qwen3
from mercury.errors import MercuryError

FAMILIES: dict[str, Family] = {  # by `model_type`
    "llama": Llama(),
    "qwen2": Qwen2(),
    "qwen3": Qwen3(),
    "dream": Dream(),
    "sdar": SDAR(),
    "llada": LLaDA(),
    "llada2_moe": LLaDA2(),
    "mdlm": MDLM(),
    "sedd": SEDD(),
}


def family_of(settings: Settings) -> Family:
    name = settings.get("model_type") or ("sedd" if "graph" in settings else None)
    if name is None:
        raise MercuryError("config.json has no model_type, and is not that of a Mercury export")
    if str(name).lower() not in FAMILIES:
        raise MercuryError(f"unknown model family '{name}'; Mercury reads {', '.join(FAMILIES)}")
    return FAMILIES[name.lower()]
