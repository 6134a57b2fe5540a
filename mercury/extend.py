"""What a plugin imports for a loss, decoder, drafter, model family, schedule, task or reward.

`docs/extending.md` shows an example of each, and says which of these classes' members are public.
"""

import inspect
from typing import Any, TypeVar

from mercury.checkpoint.families import Family, SourceConfig
from mercury.diffusion.losses import Loss, Noise, Targets, Term
from mercury.diffusion.schedules import Schedule
from mercury.engine.decoding.base import Decoder, Plan, Result
from mercury.engine.decoding.block import BlockDecoder
from mercury.engine.decoding.rules import Draft, Prediction, Refined
from mercury.engine.decoding.samplers import register_rule
from mercury.engine.decoding.speculative import Drafter, Proposal
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.rewards import Reward
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask
from mercury.kernels.sampling import Draw
from mercury.model.config import ModelConfig
from mercury.registry import Registered, register_class
from mercury.schema import option

__all__ = [
    "BlockDecoder",
    "Decoder",
    "Draft",
    "Drafter",
    "Draw",
    "Family",
    "FileTask",
    "Grade",
    "Item",
    "Loss",
    "ModelConfig",
    "Noise",
    "PassInput",
    "Plan",
    "Prediction",
    "Proposal",
    "QuestionTask",
    "Refined",
    "Result",
    "Reward",
    "Schedule",
    "Sequence",
    "SourceConfig",
    "Targets",
    "Term",
    "option",
    "register",
]

Added = TypeVar("Added")


def register(added: Added) -> Added:
    """Make a class available under its `name`, or a decoding rule under its function's name."""
    thing: Any = added
    if inspect.isfunction(thing):
        register_rule(thing.__name__, thing, uses_threshold=True)
        return added
    if not (isinstance(thing, type) and issubclass(thing, Registered)):
        raise MercuryError(
            "register takes a subclass of one of this module's classes, or a rule's function"
        )
    register_class(thing)
    return added
