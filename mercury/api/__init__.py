"""The Python interface: text and options in, text out."""

from mercury.api.language_model import LanguageModel
from mercury.api.loading import load
from mercury.api.outputs import Generation, Update

__all__ = ["Generation", "LanguageModel", "Update", "load"]
