"""Rewards, which turn a graded reply into the number that reinforcement learning raises."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import PARTIAL_CREDIT, Item
from mercury.registry import Registered, Registry, register_class
from mercury.schema import build_named

REWARDS = Registry[type["Reward"]]("reward")


class Reward(Registered):
    """The base of a reward, which `reward=NAME` chooses. Its fields are its options."""

    registry = REWARDS

    @abstractmethod
    def score(self, item: Item, row: Mapping[str, Any]) -> float:
        """Return the reward of one reply to `item`. Only differences within a group matter.

        `row` is what an evaluation stores for a reply: its `text`, `tokens`, `forward_passes` and
        `finish_reason`, and the task's `answer` and `correct`.
        """


@register_class
@dataclass(frozen=True)
class TaskReward(Reward):
    """The verdict of the task's grader: 1 if the reply is right, and 0 if it is wrong."""

    name = "task"

    partial_credit: bool = False

    def score(self, item: Item, row: Mapping[str, Any]) -> float:
        if not self.partial_credit:
            return float(row["correct"])
        if PARTIAL_CREDIT not in row:
            raise MercuryError("reward.partial_credit needs a task that gives it, such as sudoku")
        return row[PARTIAL_CREDIT]


def reward_from_dict(values: Mapping[str, Any]) -> Reward:
    """Make the reward that `values["name"]` names, with the other values as its options."""
    return build_named("reward", REWARDS, {"name": TaskReward.name, **values})
