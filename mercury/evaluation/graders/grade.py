"""What every grader returns."""

from typing import NamedTuple


class Grade(NamedTuple):
    answer: str | None  # in a form that votes can be counted in; None: the text gives none
    correct: bool
    strict: bool | None = None  # by the narrowest usual rule, if there is one
    note: str | None = None  # why it failed, where that is not a wrong answer
