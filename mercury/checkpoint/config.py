"""What is known of a model besides its weights and its tokenizer."""

import dataclasses
from typing import Any

from mercury.diffusion.config import DiffusionConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.schema import Checked, Index
from mercury.text.fill_in import FillIn


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Checked):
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

    @property
    def defaults(self) -> dict[str, Any]:
        return self.decoding | self.tuned
