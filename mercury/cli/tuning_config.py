"""The options that `tune` and `calibrate` share: a checkpoint, a task, and where to save."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mercury.api import LanguageModel
from mercury.api.loading import LoadOptions
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import (
    new_folder,
    read_export_config,
    save_export,
    update_export_config,
)
from mercury.checkpoint.training_summary import training_summary
from mercury.errors import MercuryError
from mercury.schema import Count

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TuningConfig(LoadOptions):
    """The options of a command that finds new defaults for a checkpoint."""

    checkpoint: str
    task: dict[str, Any]
    decoding: dict[str, Any]  # Only the decoding options that the user set.
    output: str | None = None  # None changes the checkpoint's own config.json.
    limit: Count | None = None
    batch_size: Count = 32

    def load_for_search(self) -> LanguageModel:
        """Load the checkpoint, and check before the long search that its result can be saved."""
        lm = self.load(self.checkpoint)
        if self.output is not None:
            new_folder(self.output)
        elif read_export_config(Path(self.checkpoint)) is None:
            raise MercuryError(
                f"{self.checkpoint} is no local export; give a new folder as output="
            )
        folder = Path(self.output or self.checkpoint).absolute()
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not os.access(nearest_existing, os.W_OK):
            raise MercuryError(f"cannot write to {folder}; give another folder as output=")
        return lm

    def save(
        self, lm: LanguageModel, change: Callable[[CheckpointConfig], CheckpointConfig]
    ) -> None:
        """Apply `change` to the checkpoint's stored config, or export `lm` to `output` with it.

        The stored config is read again because `lm.config` includes the options of loading.
        """
        if self.output is None:
            update_export_config(Path(self.checkpoint), change)
        else:
            training = training_summary(self.checkpoint)
            export = dataclasses.replace(lm.export(), config=change(lm.config), training=training)
            save_export(export, new_folder(self.output))
        logger.info("saved in %s", self.output or self.checkpoint)
