"""Train, sample and evaluate diffusion language models. `docs/api.md` lists what is public."""

import importlib
from typing import TYPE_CHECKING, Any

from mercury.errors import MercuryError

if TYPE_CHECKING:
    from mercury.api import Generation, LanguageModel, Update, load

__version__ = "0.1.0"
__all__ = ["Generation", "LanguageModel", "MercuryError", "Update", "load"]


def __getattr__(name: str) -> Any:
    # Deferred, so that `import mercury` does not load torch.
    if name == "HarnessModel":  # not in `__all__`, since it needs the lm-eval extra
        return importlib.import_module("mercury.evaluation.harness").HarnessModel
    if name in __all__:
        return getattr(importlib.import_module("mercury.api"), name)
    raise AttributeError(f"module 'mercury' has no attribute '{name}'")
