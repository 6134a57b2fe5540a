"""What every grader returns."""

from typing import NamedTuple


class Grade(NamedTuple):
    """The verdict on one reply."""

    # The answer that the reply gives, or None if it gives none. It is normalised, so that equal
    # answers are equal strings and can be counted as votes.
    answer: str | None
    correct: bool
    strict: bool | None = None  # Whether it is correct by the benchmark's narrowest rule, if any.
    note: str | None = None  # Why it failed, where there is more to say, such as "timeout".
