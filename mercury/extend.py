"""What a schedule, a decoding rule or a task of your own needs. `docs/extending.md` shows each."""

import inspect
from typing import Any, TypeVar

from mercury.diffusion.schedules import Schedule
from mercury.engine.decoding.rules import RULES, Draft, Prediction, Refined, Rule
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask
from mercury.kernels.sampling import Draw
from mercury.registry import Registered, register_class
from mercury.schema import option

__all__ = [
    "Draft",
    "Draw",
    "FileTask",
    "Grade",
    "Item",
    "Prediction",
    "QuestionTask",
    "Refined",
    "Schedule",
    "option",
    "register",
]

Added = TypeVar("Added")


def register(added: Added) -> Added:
    """A schedule or a task, by its class's `name`, or a rule, by its function's."""
    thing: Any = added
    if inspect.isfunction(thing):
        RULES.add(thing.__name__, Rule(thing, uses_threshold=True), thing.__module__)
        return added
    if not (isinstance(thing, type) and issubclass(thing, Registered)):
        raise MercuryError(
            "register takes a subclass of one of this module's classes, or a rule's function"
        )
    register_class(thing)
    return added
