"""What `tune` and `calibrate` share: a checkpoint, a task, and where new defaults are saved."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mercury.api import LanguageModel, load
from mercury.api.loading import LoadOptions
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import new_folder, revise_card, stored_card
from mercury.errors import MercuryError
from mercury.schema import Count


@dataclasses.dataclass(frozen=True)
class Adjusting(LoadOptions):
    checkpoint: str
    task: dict[str, Any]
    decoding: dict[str, Any]  # only what was chosen
    output: str | None = None
    limit: Count | None = None
    batch_size: Count = 32

    def load(self) -> LanguageModel:
        """A place that the result could not be saved in is refused now."""
        lm = load(self.checkpoint, **self.load_options())
        if self.output is not None:
            new_folder(self.output)
        elif stored_card(Path(self.checkpoint)) is None:
            raise MercuryError(
                f"{self.checkpoint} is no local export; give a new folder as output="
            )
        place = Path(self.output or self.checkpoint).absolute()
        if not os.access(next(filter(Path.exists, [place, *place.parents])), os.W_OK):
            raise MercuryError(f"cannot write to {place}; give another folder as output=")
        return lm

    def save(
        self, lm: LanguageModel, change: Callable[[CheckpointConfig], CheckpointConfig]
    ) -> None:
        if self.output is None:
            revise_card(Path(self.checkpoint), change)
        else:
            lm.config = change(lm.config)
            lm.save(self.output)
        say(f"saved in {self.output or self.checkpoint}")


def say(message: str) -> None:
    print(message, file=sys.stderr)
