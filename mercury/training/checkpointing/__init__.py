"""Saving a run and resuming it. `mercury.checkpoint.training_checkpoint` reads the files.

- `recipe` lists the settings that a resumed run must repeat, by their stored names.
- `folder` knows the files of a run.
- `state` names the tensors of a run's state, and restores them.
- `writers` writes them: as one file in a single process, and in shards on several ranks.
- `saving` is the callback that decides when to save.
"""

from mercury.training.checkpointing.folder import RunFolder, RunRecord, SavedRun
from mercury.training.checkpointing.recipe import recipe_of
from mercury.training.checkpointing.saving import Checkpointer

__all__ = ["Checkpointer", "RunFolder", "RunRecord", "SavedRun", "recipe_of"]
