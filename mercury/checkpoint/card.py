"""What is known of a model besides its weights and its tokenizer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import schedule_from_dict, schedule_to_dict
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.schema import Checked, Index, build
from mercury.text.fill_in import FillIn


@dataclasses.dataclass(frozen=True)
class Card(Checked):
    """All that an export's `config.json` says."""

    model: ModelConfig
    diffusion: DiffusionConfig
    end_token_ids: tuple[Index, ...] = ()
    chat: bool = False  # trained to answer, so a text prompt is a user's turn
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)  # default options
    start_token: bool = True  # whether a text that is no chat follows the tokenizer's start token
    base_model: str | None = None  # the hub id that it descends from
    fill_in: FillIn | None = None  # the markers with which it learnt to fill in the middle

    # Defaults that `tune` and `calibrate` found for these very weights. They win over `decoding`.
    tuned: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if max((self.diffusion.mask_token_id or 0, *self.end_token_ids)) >= self.model.vocab_size:
            raise MercuryError(
                f"mask and end token ids must be below model.vocab_size, {self.model.vocab_size}"
            )
        objective = self.diffusion.objective
        if self.model.logit_shift and self.diffusion.denoises and not objective.whole_sequence:
            raise MercuryError("a model with shifted logits needs objective.whole_sequence=true")

    @property
    def defaults(self) -> dict[str, Any]:
        return self.decoding | self.tuned

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        values["diffusion"]["schedule"] = schedule_to_dict(self.diffusion.schedule)
        if not self.model.quantize_head:  # so that version 1 is written as it always was
            del values["model"]["quantize_head"]
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Card":
        diffusion = values.get("diffusion")
        if isinstance(diffusion, dict) and isinstance(diffusion.get("schedule"), dict):
            diffusion = {**diffusion, "schedule": schedule_from_dict(diffusion["schedule"])}
        return build(cls, {**values, "diffusion": diffusion})
