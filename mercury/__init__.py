"""Train, sample and evaluate diffusion language models. `docs/api.md` lists what is public."""

import importlib
from typing import TYPE_CHECKING, Any

from mercury.errors import MercuryError

if TYPE_CHECKING:
    from mercury.api import Generation, LanguageModel, Update, load

__version__ = "0.1.0"
__all__ = ["Generation", "LanguageModel", "MercuryError", "Update", "load"]


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that `import mercury` does not load PyTorch."""
    if name == "HarnessModel":  # It needs the lm-eval extra, so `__all__` leaves it out.
        return importlib.import_module("mercury.evaluation.harness").HarnessModel
    if name in __all__:
        return getattr(importlib.import_module("mercury.api"), name)
    raise AttributeError(f"module 'mercury' has no attribute '{name}'")
