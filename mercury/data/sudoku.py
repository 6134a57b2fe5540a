"""Sudoku puzzles of 4 x 4 or 9 x 9 cells, each with exactly one solution.

A grid is written row by row as one run of digits, with 0 for a blank. A puzzle's solution decides
its split, so a model is never tested on a complete grid that it has seen.
"""

import functools
import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mercury.data.problems import Problem, ProblemGenerator, ProblemSplit
from mercury.errors import MercuryError
from mercury.schema import Count

BLANK = 0
# By the size of the grid. Beyond the most, few grids have a puzzle with only one solution.
_USUAL_BLANKS = {4: range(7, 13), 9: range(30, 46)}
_MOST_BLANKS = {4: 12, 9: 55}
# There are 288 complete grids of 4 x 4. In their sorted order, a bit is set for each of the 88 that
# the public file of SPG (Wang et al., 2025) has. They are the test split.
_SMALL_TEST_GRIDS = 0x00160201202854217B402929548040D833A406F80254CB684A450C880381880BCA003220
_TEST_ONE_IN = 8  # of the grids of 9 x 9


@dataclass(frozen=True)
class SudokuProblems(ProblemGenerator):
    """Generates puzzles of `size` x `size` cells, of which `blanks` are to be filled."""

    size: Literal[4, 9] = 4
    blanks: Count | None = None  # None is 7 to 12 for the small size, and 30 to 45 for the large.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blanks and self.blanks > _MOST_BLANKS[self.size]:
            raise MercuryError(
                f"a Sudoku of size {self.size} takes at most {_MOST_BLANKS[self.size]} blanks,"
                f" got {self.blanks}"
            )

    def generate(self, split: ProblemSplit) -> Iterator[Problem]:
        rng = random.Random(f"{split} {self.seed}")
        for _ in range(self.count):
            grid = next(solutions([BLANK] * self.size**2, rng))
            while split_of(grid) != split:
                grid = next(solutions([BLANK] * self.size**2, rng))
            blanks = self.blanks or rng.choice(_USUAL_BLANKS[self.size])
            yield Problem(_as_text(_puzzle_of(grid, blanks, rng)), _as_text(grid))


def split_of(grid: list[int]) -> ProblemSplit:
    if len(grid) == 4 * 4:
        is_test = bool(_SMALL_TEST_GRIDS >> _small_grids().index(grid) & 1)
    else:
        is_test = zlib.crc32(bytes(grid)) % _TEST_ONE_IN == 0
    return "test" if is_test else "train"


def solutions(puzzle: list[int], rng: random.Random | None = None) -> Iterator[list[int]]:
    """Yield every way to complete `puzzle`, by backtracking. `rng` makes their order random."""
    options = {cell: _options(puzzle, cell) for cell, digit in enumerate(puzzle) if digit == BLANK}
    return _completions(list(puzzle), options, rng)


def is_solution(grid: list[int], puzzle: list[int]) -> bool:
    """Return whether `grid` is complete, keeps the given digits, and breaks no rule."""
    return len(grid) == len(puzzle) and all(
        given in (BLANK, digit) and digit in _options(grid, cell)
        for cell, (digit, given) in enumerate(zip(grid, puzzle, strict=True))
    )


def _completions(
    grid: list[int], options: dict[int, set[int]], rng: random.Random | None
) -> Iterator[list[int]]:
    if not options:
        yield list(grid)
        return
    cell = min(options, key=lambda blank: len(options[blank]))
    digits = sorted(options[cell])
    if rng is not None:
        rng.shuffle(digits)
    for digit in digits:
        grid[cell] = digit
        left = {blank: possible for blank, possible in options.items() if blank != cell}
        for peer in _peers(len(grid))[cell] & left.keys():
            left[peer] = left[peer] - {digit}
        yield from _completions(grid, left, rng)


def _puzzle_of(grid: list[int], blanks: int, rng: random.Random) -> list[int]:
    """Blank cells in a random order, but none that would allow a second solution.

    The puzzle has fewer than `blanks` if no further cell can go.
    """
    puzzle = list(grid)
    for cell in rng.sample(range(len(grid)), len(grid)):
        if puzzle.count(BLANK) == blanks:
            break
        others = _options(puzzle, cell) - {grid[cell]}
        variants = ([*puzzle[:cell], digit, *puzzle[cell + 1 :]] for digit in others)
        if not any(next(solutions(variant), None) for variant in variants):
            puzzle[cell] = BLANK
    return puzzle


def _options(grid: list[int], cell: int) -> set[int]:
    """Return the digits that no other cell of the same row, column or box has."""
    digits = set(range(1, math.isqrt(len(grid)) + 1))
    return digits.difference(grid[peer] for peer in _peers(len(grid))[cell])


@functools.cache
def _peers(num_cells: int) -> list[set[int]]:
    """Return, for each cell, the others in its row, its column and its box."""
    size = math.isqrt(num_cells)
    box = math.isqrt(size)
    places = [divmod(cell, size) for cell in range(num_cells)]
    units = [
        {("row", row), ("column", column), ("box", row // box, column // box)}
        for row, column in places
    ]
    return [
        {other for other in range(num_cells) if other != cell and units[cell] & units[other]}
        for cell in range(num_cells)
    ]


@functools.cache
def _small_grids() -> list[list[int]]:
    return sorted(solutions([BLANK] * 4 * 4))


def _as_text(grid: list[int]) -> str:
    return "".join(map(str, grid))
