"""The Python interface: text and options in, text out."""

from mercury.api.language_model import LanguageModel, load
from mercury.api.outputs import Generation, Update

__all__ = ["Generation", "LanguageModel", "Update", "load"]
