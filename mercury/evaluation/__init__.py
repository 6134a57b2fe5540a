"""Evaluation: tasks and their graders, the runs that score a model on them, and reports.

`run.py` is the place to start. It joins a task (`tasks/`) to a source of replies, which is a loaded
model (`executors.py`), a server (`endpoint.py`) or a file (`predictions.py`), and writes the graded
rows to a folder (`results.py`). `report/` turns such folders into tables and plots.
"""
