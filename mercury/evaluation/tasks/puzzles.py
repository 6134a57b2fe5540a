"""Countdown and Sudoku, from a public file or from the test split of their generators."""

import dataclasses
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from mercury.data import countdown, sudoku
from mercury.data.problems import ProblemGenerator, ProblemSplit
from mercury.data.rows import Fields, field
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.puzzles import grade_countdown, read_grid
from mercury.evaluation.tasks.base import (
    PARTIAL_CREDIT,
    FileTask,
    Item,
    ModelInfo,
    Prompt,
    required_text,
)
from mercury.registry import register_class
from mercury.schema import options_of

_COUNTDOWN_RULES = (
    "Write an arithmetic expression that equals the target. Use each of the numbers exactly once,"
    r" with + - * / and brackets. Put the expression within \boxed{}."
)
_SUDOKU_RULES = (
    "Solve this Sudoku of {size} x {size} cells. It is written row by row, with 0 for a blank. Each"
    " row, each column and each box of {box} x {box} cells must hold the digits 1 to {size} once."
    r" Put the solution, as {cells} digits in the same order, within \boxed{{}}."
)
_WHOLE_NUMBER = re.compile(r"\s*(-?[0-9]{1,18})(?:\.0*)?\s*")  # A spreadsheet may write 51.0.
_GRID_CELLS = (4 * 4, 9 * 9)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PuzzleTask(ProblemGenerator, FileTask):
    """Puzzles from the file `path`, or else generated ones."""

    max_tokens = 256

    # Whether a prompt states the rules. None states them to a model that others have pretrained.
    instructions: bool | None = None

    # The options that say which puzzles are generated, apart from `count` and `seed`.
    difficulty: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path or self.shots:  # Worked examples are generated even beside a file.
            return
        for name, default in self._generator_defaults().items():
            if getattr(self, name) != default:
                raise MercuryError(f"task.{name} is for generated puzzles, and task.path is given")

    @abstractmethod
    def difficulty_of(self, item: Item) -> dict[str, Any]:
        """Return the options that generate puzzles of this one's size."""

    @abstractmethod
    def generated_items(self, split: ProblemSplit) -> Iterator[Item]:
        """Yield `count` items of one split."""

    @abstractmethod
    def rules(self, item: Item) -> str:
        """Return what a model that was not trained on these puzzles needs to be told."""

    def items(self) -> dict[int, Item]:
        return super().items() if self.path else dict(enumerate(self.generated_items("test")))

    def training_items(self, count: int) -> Iterator[Item]:
        like_file = self.difficulty_of(self.items()[0]) if self.path else {}
        return dataclasses.replace(self, path=None, count=count, **like_file).generated_items(
            "train"
        )

    def with_path(self, path: str) -> "_PuzzleTask":
        return dataclasses.replace(self, path=path, **self._generator_defaults())

    def _generator_defaults(self) -> dict[str, Any]:
        options = options_of(type(self))
        return {name: options[name].default for name in ("count", "seed", *self.difficulty)}

    def examples(self) -> Iterator[Item]:
        return super().examples() if self.shots_path else self.training_items(2 * self.shots)

    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        if self.instructions is None:
            return dataclasses.replace(self, instructions=model.pretrained).prompter(items, model)
        return super().prompter(items, model)

    def ask(self, item: Item, chat: bool) -> str:
        if self.instructions:
            item = dataclasses.replace(item, question=f"{self.rules(item)}\n\n{item.question}")
        return super().ask(item, chat)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Countdown(countdown.CountdownProblems, _PuzzleTask):
    """Reach a target from some numbers. A row has `input` and `output`, or `nums` and `target`."""

    name = "countdown"
    columns = ("input", "output", "nums", "target")
    difficulty = ("numbers",)

    def difficulty_of(self, item: Item) -> dict[str, Any]:
        return {"numbers": len(item.context)}

    def item(self, row: Fields) -> Item:
        listed = field(row, "nums") or field(row, "input")
        if not isinstance(listed, list):
            listed = re.split(r"[\s,;]+", required_text(row, "input", "nums").strip("[]() "))
        target = _whole_number(required_text(row, "output", "target"))
        return _countdown_item([_whole_number(str(number)) for number in listed], target)

    def generated_items(self, split: ProblemSplit) -> Iterator[Item]:
        for numbers, target, expression in self.puzzles(split):
            yield _countdown_item(numbers, target, countdown.answer_of(expression))

    def rules(self, item: Item) -> str:
        return _COUNTDOWN_RULES

    def grade(self, item: Item, text: str) -> Grade:
        return grade_countdown(item.context, item.gold, text)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(sudoku.SudokuProblems, _PuzzleTask):
    """Fill in a grid. A row has a `puzzle` and its `solution`, each as one run of digits."""

    name = "sudoku"
    columns = ("puzzle", "solution")
    difficulty = ("size", "blanks")

    def difficulty_of(self, item: Item) -> dict[str, Any]:
        return {"size": math.isqrt(len(item.gold))}

    def item(self, row: Fields) -> Item:
        solution = required_text(row, "solution").strip()
        puzzle = required_text(row, "puzzle").strip().replace(".", "0")
        if len(solution) not in _GRID_CELLS or not re.fullmatch("[0-9]+", puzzle + solution):
            raise MercuryError(
                f"a grid is 16 or 81 digits, got {puzzle!r:.90} and {solution!r:.90};"
                " a spreadsheet must keep these columns as text"
            )
        # A program that took the puzzle for a number has dropped its leading zeros.
        puzzle = puzzle.zfill(len(solution))
        if not sudoku.is_solution(list(map(int, solution)), list(map(int, puzzle))):
            raise MercuryError(
                f"{solution} does not solve {puzzle:.90}; a spreadsheet must keep these as text"
            )
        return _sudoku_item(puzzle, solution)

    def generated_items(self, split: ProblemSplit) -> Iterator[Item]:
        return (_sudoku_item(puzzle, solution) for puzzle, solution in self.generate(split))

    def rules(self, item: Item) -> str:
        size = math.isqrt(len(item.gold))
        return _SUDOKU_RULES.format(size=size, box=math.isqrt(size), cells=len(item.gold))

    def answer(self, item: Item, chat: bool) -> str:
        boxed = dataclasses.replace(item, solution=rf"\boxed{{{item.solution}}}")
        return super().answer(boxed if self.instructions else item, chat)

    def grade(self, item: Item, text: str) -> Grade:
        grid = read_grid(text, len(item.gold))
        puzzle = list(map(int, item.question))
        return Grade(grid, grid is not None and sudoku.is_solution(list(map(int, grid)), puzzle))

    def assess(self, item: Item, text: str) -> Fields:
        """Also count the blank cells that are right, even in a grid of the wrong length."""
        columns = dict(super().assess(item, text))
        grid = item.gold if columns["correct"] else columns["answer"] or ""
        cells = zip(item.question, item.gold, grid, strict=False)
        num_right = sum(given == "0" and digit == gold for given, gold, digit in cells)
        num_blanks = item.question.count("0")
        credit = num_right / num_blanks if num_blanks else float(columns["correct"])
        if len(grid) != len(item.gold):  # Otherwise RL would have no reason to end a reply.
            credit = 0.0
        return columns | {"blanks": num_blanks, "right_blanks": num_right, PARTIAL_CREDIT: credit}

    def metrics(self, rows: Sequence[Fields]) -> dict[str, Any]:
        num_right, num_blanks = (sum(row[x] for row in rows) for x in ("right_blanks", "blanks"))
        return super().metrics(rows) | {"cell_accuracy": num_right / max(num_blanks, 1)}


def _countdown_item(numbers: list[int], target: int, solution: str = "") -> Item:
    return Item(countdown.question_of(numbers, target), target, solution, context=numbers)


def _sudoku_item(puzzle: str, solution: str) -> Item:
    return Item(puzzle, solution, solution, groups={"blanks": puzzle.count("0")})


def _whole_number(text: str) -> int:
    match = _WHOLE_NUMBER.fullmatch(text)
    if match is None:
        raise MercuryError(f"Countdown's numbers and target are whole numbers, got {text!r:.40}")
    return int(match[1])
