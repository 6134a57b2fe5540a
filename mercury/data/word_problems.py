"""Arithmetic word problems with worked answers in GSM8K's format, generated from a seed.

This is a toy task. A laptop learns it in minutes, and its fixed phrasing is far easier to decode in
parallel than real text. A hash of a problem's arithmetic decides its split, so no seed can put a
test problem into the training set, even with another person or other things in it.
"""

import itertools
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from mercury.data.problems import Problem, ProblemGenerator, ProblemSplit
from mercury.errors import MercuryError
from mercury.schema import Range

_NAMES = "Ava Ben Cleo Dev Elsa Finn Gia Hugo Ivy Jon Kai Lena Mia Noah Omar Pia".split()
_THINGS = "apples books cards coins eggs marbles pens plums shells stamps stickers toys".split()
_EVENTS = {
    "+": ["buys {} more", "finds {} more", "is given {} more", "wins {} more"],
    "-": ["sells {}", "loses {}", "gives away {}", "donates {}"],
}
_TOTALS = range(10, 100)
_CHANGES = range(2, 10)
_TEST_ONE_IN = 8  # One chain of arithmetic in this many belongs to the test split.


@dataclass(frozen=True)
class WordProblems(ProblemGenerator):
    """Generates problems of `min_steps` to `max_steps` sums or differences.

    The last line of an answer is `#### ` and the result.
    """

    min_steps: Annotated[int, Range(1, 100)] = 2
    max_steps: Annotated[int, Range(1, 100)] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_steps > self.max_steps:
            raise MercuryError(f"min_steps ({self.min_steps}) exceeds max_steps ({self.max_steps})")

    def generate(self, split: ProblemSplit) -> Iterator[Problem]:
        rng = random.Random(f"{split} {self.seed}")
        for _ in range(self.count):
            steps = rng.randint(self.min_steps, self.max_steps)
            totals = _running_totals(rng, steps)
            while _split_of(totals) != split:
                totals = _running_totals(rng, steps)
            yield _write_problem(rng, totals)


def _running_totals(rng: random.Random, steps: int) -> list[int]:
    """Return a problem's starting amount, and the amount after each of its steps."""
    totals = [rng.choice(_TOTALS)]
    while len(totals) <= steps:
        total = totals[-1] + rng.choice((1, -1)) * rng.choice(_CHANGES)
        if total in _TOTALS:
            totals.append(total)
    return totals


def _split_of(totals: list[int]) -> ProblemSplit:
    return "test" if zlib.crc32(bytes(totals)) % _TEST_ONE_IN == 0 else "train"


def _write_problem(rng: random.Random, totals: list[int]) -> Problem:
    name = rng.choice(_NAMES)
    things = rng.choice(_THINGS)
    sentences = [f"{name} has {totals[0]} {things}."]
    answer_lines = []
    for before, after in itertools.pairwise(totals):
        sign = "+" if after > before else "-"
        change = abs(after - before)
        event = rng.choice(_EVENTS[sign]).format(change)
        sentences.append(f"{name} {event}.")
        expression = f"{before}{sign}{change}"
        answer_lines.append(
            f"Then {name} has {expression} = <<{expression}={after}>>{after} {things}."
        )
    sentences.append(f"How many {things} does {name} have now?")
    answer_lines.append(f"#### {totals[-1]}")
    return Problem(question=" ".join(sentences), answer="\n".join(answer_lines))
