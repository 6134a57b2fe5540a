"""Arithmetic word problems with worked answers in GSM8K's format, generated from a seed.

A toy task: a laptop learns it in minutes, and its fixed phrasing is far easier to decode in
parallel than real text. A hash of a problem's arithmetic decides its split, so no seed can put a
test problem into the training set, not even under other names.
"""

import itertools
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Range, Seed

_NAMES = "Ava Ben Cleo Dev Elsa Finn Gia Hugo Ivy Jon Kai Lena Mia Noah Omar Pia".split()
_THINGS = "apples books cards coins eggs marbles pens plums shells stamps stickers toys".split()
_EVENTS = {
    "+": ["buys {} more", "finds {} more", "is given {} more", "wins {} more"],
    "-": ["sells {}", "loses {}", "gives away {}", "donates {}"],
}
_TOTALS = range(10, 100)
_CHANGES = range(2, 10)
_TEST_SHARE = 8  # one chain of arithmetic in this many is a test problem


class Problem(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class WordProblems(Checked):
    count: Count = 500
    seed: Seed = 0
    min_steps: Annotated[int, Range(1, 100)] = 2
    max_steps: Annotated[int, Range(1, 100)] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_steps > self.max_steps:
            raise MercuryError(f"min_steps ({self.min_steps}) exceeds max_steps ({self.max_steps})")

    def generate(self, split: Literal["train", "test"]) -> Iterator[Problem]:
        rng = random.Random(f"{split} {self.seed}")
        for _ in range(self.count):
            steps = rng.randint(self.min_steps, self.max_steps)
            totals = _chain(rng, steps)
            while (zlib.crc32(bytes(totals)) % _TEST_SHARE == 0) != (split == "test"):
                totals = _chain(rng, steps)
            yield _phrase(rng, totals)


def _chain(rng: random.Random, steps: int) -> list[int]:
    """The running totals of one problem."""
    totals = [rng.choice(_TOTALS)]
    while len(totals) <= steps:
        total = totals[-1] + rng.choice((1, -1)) * rng.choice(_CHANGES)
        if total in _TOTALS:
            totals.append(total)
    return totals


def _phrase(rng: random.Random, totals: list[int]) -> Problem:
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    story, working = [f"{name} has {totals[0]} {things}."], []
    for before, after in itertools.pairwise(totals):
        sign, change = "+" if after > before else "-", abs(after - before)
        story.append(f"{name} {rng.choice(_EVENTS[sign]).format(change)}.")
        sum_ = f"{before}{sign}{change}"
        working.append(f"Then {name} has {sum_} = <<{sum_}={after}>>{after} {things}.")
    story.append(f"How many {things} does {name} have now?")
    return Problem(" ".join(story), "\n".join([*working, f"#### {totals[-1]}"]))
