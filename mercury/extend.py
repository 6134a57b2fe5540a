"""What a schedule, a decoding rule or a task of your own needs. `docs/extending.md` shows each."""

import inspect
from typing import Any, TypeVar

from mercury.diffusion.schedules import Schedule, add_schedule
from mercury.errors import MercuryError
from mercury.evaluation.grading.grade import Grade
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask, add_task
from mercury.kernels.sampling import Draw
from mercury.sampling.rules import RULES, Draft, Prediction, Refined, Rule
from mercury.schema import unchecked_fields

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
    "register",
]

Added = TypeVar("Added")


def register(added: Added) -> Added:
    """A schedule or a task, by its class's `name`, or a rule, by its function's."""
    thing: Any = added
    if inspect.isfunction(thing):
        RULES.add(thing.__name__, Rule(thing, thresholded=True), thing.__module__)
        return added
    if not (isinstance(thing, type) and issubclass(thing, Schedule | QuestionTask)):
        raise MercuryError("register takes a Schedule, a QuestionTask, or a rule's function")
    if "name" not in vars(thing) or "__dataclass_fields__" not in vars(thing):
        raise MercuryError(f"{thing.__name__} needs a name, and @dataclass(frozen=True) below this")
    if missing := sorted(thing.__abstractmethods__):
        raise MercuryError(f"{thing.__name__} needs a method '{missing[0]}'")
    for name in unchecked_fields(thing):
        raise MercuryError(
            f"{thing.__name__}.{name} must be int, float, bool, str, dict, a Literal,"
            " or tuple[X, ...] or X | None of those"
        )
    add_schedule(thing) if issubclass(thing, Schedule) else add_task(thing)
    return added
