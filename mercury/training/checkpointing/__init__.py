"""Saving a run and resuming it.

- `recipe` lists the settings that a resumed run must repeat, by their stored names.
- `folder` reads and writes the files of a run.
- `state` gathers the weights and the optimizer's state from the ranks, and scatters them back.
- `saving` is the callback that decides when to save.
"""

from mercury.training.checkpointing.folder import RunFolder, RunRecord, SavedRun
from mercury.training.checkpointing.recipe import recipe_of
from mercury.training.checkpointing.saving import Checkpointer
from mercury.training.checkpointing.state import gather_ema_weights

__all__ = ["Checkpointer", "RunFolder", "RunRecord", "SavedRun", "gather_ema_weights", "recipe_of"]
