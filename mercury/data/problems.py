"""What the generators of problems share. Each has a training split and a test split."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mercury.schema import Checked, Count, Seed

ProblemSplit = Literal["train", "test"]


class Problem(NamedTuple):
    """A question, and the reply that a model is taught to give."""

    question: str
    answer: str


@dataclass(frozen=True)
class ProblemGenerator(Checked, ABC):
    """Generates `count` problems from a seed. No seed puts a problem into both splits.

    Its repr is part of `Source.identity`, so the names of a subclass and its fields must stay.
    """

    count: Count = 500
    seed: Seed = 0

    @abstractmethod
    def generate(self, split: ProblemSplit) -> Iterator[Problem]:
        """Yield the problems of one split. The same settings always give the same problems."""
