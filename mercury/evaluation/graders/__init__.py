"""The graders. Each compares a reply's text with a reference answer, and knows nothing of tasks.

`numbers.py`, `latex.py`, `words.py`, `puzzles.py` and `code.py` each grade one kind of answer, and
return a `Grade`. `judge.py` scores text that has no reference. The other modules serve these.
"""
