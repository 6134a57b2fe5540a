"""Text that was generated earlier, or elsewhere."""

import collections
from collections.abc import Mapping

from mercury.data.rows import Fields, field, read_rows, text_field
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import Item, WritingTask
from mercury.evaluation.tasks.lcb import LiveCodeBench


def read_predictions(
    task: WritingTask, items: Mapping[int, Item], path: str, limit: int | None
) -> list[Fields]:
    """An id has a row for each sample. Rows of other ids than the task's dates keep are skipped."""
    counts = collections.Counter[int]()
    last, windowed = max(items), isinstance(task, LiveCodeBench) and task.end_date

    def parsed(row: Fields) -> Fields:
        name = text_field(row, "id")
        if not (name.isdecimal() and len(name) < 19 and (windowed or int(name) <= last)):
            raise MercuryError(f"id must be a row of the task, 0 to {last}; got {name:.40}")
        index, asked = int(name), field(row, "question")
        if (sample := counts[index]) == task.samples:
            times = "twice" if sample == 1 else f"{sample + 1} times"
            raise MercuryError(f"id {index} appears {times}, and task.samples is {task.samples}")
        counts[index] += 1
        if index in items and isinstance(asked, str) and items[index].question.strip() not in asked:
            raise MercuryError(f"its question is not row {index} of task={task.name} as given")
        text = "" if field(row, "text") is None and "text" in row else text_field(row, "text")
        return {"id": index, "sample": sample, "text": text}

    rows = list(read_rows(path, parsed, ("id", "text")))
    kept = set(sorted(counts.keys() & items.keys())[:limit])
    if not kept:
        raise MercuryError(f"no id of {path} is in the task")
    if short := [index for index in kept if counts[index] < task.samples]:
        raise MercuryError(
            f"{path} has fewer than task.samples={task.samples} rows of id {min(short)}"
        )
    return [row for row in rows if row["id"] in kept]
