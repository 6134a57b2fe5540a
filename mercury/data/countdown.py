"""Countdown problems: reach a target from some numbers, using each once, with + - * and /.

The numbers and the target are from 1 to 100, as in the public file of d1 (Zhao et al., 2025). A
hash of the numbers decides a problem's split, whatever their order and the target.
"""

import itertools
import operator
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from mercury.data.problems import Problem, ProblemGenerator, ProblemSplit
from mercury.schema import Range

_VALUES = range(1, 101)
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_NUM_BUCKETS = 2048
# A bit is set for each bucket of the hash into which a problem of the public file falls. These
# buckets, about one in eight, are the test split.
_TEST_BUCKETS = int(
    "800300049000000048008004100c04020000600400020000022000020800d0a3"
    "44808000020400b0000000010020001020801000000020080200561009001820"
    "0022000800400201000000000887800014ca8104010484080130008400001020"
    "82020080000008a40109401002400400c0000809000000040820000508a04288"
    "20040401008000d0102800008800416000002110000054000420040850004000"
    "804a4083000300000000100100c3010428001080080000402000000450000100"
    "004001008000002000214400000000010040400040220000400b004003101400"
    "01000080001102000501002110093000000082000400010000918040f0000000",
    16,
)


@dataclass(frozen=True)
class CountdownProblems(ProblemGenerator):
    """Generates problems that each have `numbers` numbers, and at least one solution."""

    numbers: Annotated[int, Range(2, 8)] = 3

    def generate(self, split: ProblemSplit) -> Iterator[Problem]:
        for numbers, target, expression in self.puzzles(split):
            yield Problem(question_of(numbers, target), answer_of(expression))

    def puzzles(self, split: ProblemSplit) -> Iterator[tuple[list[int], int, str]]:
        """Yield each problem's numbers, its target, and an expression that solves it."""
        rng = random.Random(f"{split} {self.seed}")
        for _ in range(self.count):
            solved = None
            while solved is None:
                numbers = rng.choices(_VALUES, k=self.numbers)
                if split_of(numbers) == split:
                    solved = _random_expression(rng, numbers)
            target, expression = solved
            yield numbers, target, _plain_sum(numbers, target) or expression


def question_of(numbers: Sequence[int], target: int) -> str:
    return f"Numbers: {list(numbers)}\nTarget: {target}"


def answer_of(expression: str) -> str:
    return rf"\boxed{{{expression}}}"


def split_of(numbers: Sequence[int]) -> ProblemSplit:
    bucket = zlib.crc32(bytes(sorted(numbers))) % _NUM_BUCKETS
    return "test" if _TEST_BUCKETS >> bucket & 1 else "train"


def _random_expression(rng: random.Random, numbers: list[int]) -> tuple[int, str] | None:
    """Combine the numbers at random. Return None unless the value can be a target."""
    parts = [(number, str(number)) for number in numbers]
    while len(parts) > 1:
        rng.shuffle(parts)
        (left, left_text), (right, right_text) = parts.pop(), parts.pop()
        sign = rng.choice("+-*/")
        if sign == "/" and (right == 0 or left % right):
            return None
        parts.append((_OPERATIONS[sign](left, right), f"({left_text}{sign}{right_text})"))
    value, text = parts[0]
    return (value, text[1:-1]) if value in _VALUES else None


def _plain_sum(numbers: list[int], target: int) -> str | None:
    """Return a solution that only adds and then subtracts, in the numbers' order, if there is one.

    One spelling for each problem is much easier to learn than all that are equivalent.
    """
    for signs in itertools.product((1, -1), repeat=len(numbers)):
        terms = list(map(operator.mul, signs, numbers))
        if sum(terms) == target:
            terms.sort(key=lambda term: term < 0)
            return "".join(f"{term:+}" for term in terms).removeprefix("+")
    return None
