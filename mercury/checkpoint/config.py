"""What is known of a model besides its weights and its tokenizer."""

import dataclasses
from typing import Any

from mercury.diffusion.config import DiffusionConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.schema import Checked, Index
from mercury.text.fill_in import FillIn


@dataclasses.dataclass(frozen=True)
class Origin(Checked):
    """The other project's checkpoint that a model descends from, and whose layout it can take."""

    family: str
    options: dict[str, Any]  # those that the family declares
    location: str  # a hub id with its revision, or an absolute path
    config: dict[str, Any]  # the contents of its `config.json`
    generation_config: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Checked):
    """All that an export says of its model. `stored_config` maps fields to keys."""

    model: ModelConfig
    diffusion: DiffusionConfig
    end_token_ids: tuple[Index, ...] = ()
    chat: bool = False  # The model was trained on chats, so a text prompt is a user's turn.
    # These are the defaults of the decoding options, as the model's author set them.
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)
    start_token: bool = True  # A text that is not a chat begins with the tokenizer's start token.
    base_model: str | None = None  # This is the hub id of the model that it descends from.
    fill_in: FillIn | None = None  # It learnt to fill in the middle with these marker tokens.
    # `mercury tune` and `mercury calibrate` found these defaults for exactly these weights.
    tuned: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model.sliding_window and self.diffusion.objective.whole_sequence:
            raise MercuryError("model.sliding_window cannot go with objective.whole_sequence")
        special_ids = [self.diffusion.mask_token_id or 0, *self.end_token_ids]
        if max(special_ids) >= self.model.vocab_size:
            raise MercuryError(
                f"mask and end token ids must be below model.vocab_size, {self.model.vocab_size}"
            )

    @property
    def defaults(self) -> dict[str, Any]:
        """The defaults of the decoding options. A tuned value wins over the author's."""
        return self.decoding | self.tuned
