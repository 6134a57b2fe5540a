"""Read replies that were generated earlier or elsewhere, so that they can be graded."""

import collections
import re
from collections.abc import Mapping

from mercury.data.rows import Fields, field, key_of, read_rows, text_field
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import CUT_IN_REASONING, GenerativeTask, Item
from mercury.evaluation.tasks.lcb import LiveCodeBench

_WHOLE_FLOAT = re.compile(r"(\d+)\.0*")
_MAX_ID_DIGITS = 18  # Any such number fits in 64 bits.


def read_predictions(
    task: GenerativeTask,
    items: Mapping[int, Item],
    path: str,
    limit: int | None,
    encoding: str | None = None,
) -> list[Fields]:
    """Return the ungraded rows of the file at `path`, for the first `limit` items that it answers.

    The file must have `task.samples` rows for each id that it names. Rows for LiveCodeBench
    problems outside the task's dates are skipped.
    """
    num_samples = collections.Counter[int]()
    last_id = max(items)
    # With an end date, the file may answer problems that come after the last one that is kept.
    allow_later_ids = isinstance(task, LiveCodeBench) and bool(task.end_date)

    def parse(row: Fields) -> Fields:
        id_text = text_field(row, "id").strip()
        if whole := _WHOLE_FLOAT.fullmatch(id_text):  # A spreadsheet or pandas may write 3.0.
            id_text = whole[1]
        is_number = id_text.isdecimal() and len(id_text) <= _MAX_ID_DIGITS
        if not is_number or (int(id_text) > last_id and not allow_later_ids):
            raise MercuryError(f"id must be a row of the task, 0 to {last_id}; got {id_text:.40}")
        item_id = int(id_text)

        sample = num_samples[item_id]
        if sample == task.samples:
            times = "twice" if sample == 1 else f"{sample + 1} times"
            raise MercuryError(f"id {item_id} appears {times}, and task.samples is {task.samples}")
        num_samples[item_id] += 1

        question = field(row, "question")
        can_compare = item_id in items and isinstance(question, str)
        if can_compare and items[item_id].question.strip() not in question:
            raise MercuryError(f"its question is not row {item_id} of task={task.name} as given")

        if item_id in items:
            task.check_prediction(task.for_sample(items[item_id], sample), row)

        text_is_null = key_of(row, "text") is not None and field(row, "text") is None
        text = "" if text_is_null else text_field(row, "text")
        cut_short = {CUT_IN_REASONING: True} if field(row, CUT_IN_REASONING) is True else {}
        return {"id": item_id, "sample": sample, "text": text, **cut_short}

    rows = list(read_rows(path, parse, ("id", "text"), encoding=encoding))
    kept_ids = set(sorted(num_samples.keys() & items.keys())[:limit])
    if not kept_ids:
        raise MercuryError(f"no id of {path} is in the task")
    incomplete_ids = [item_id for item_id in kept_ids if num_samples[item_id] < task.samples]
    if incomplete_ids:
        raise MercuryError(
            f"{path} has fewer than task.samples={task.samples} rows of id {min(incomplete_ids)}"
        )
    return [row for row in rows if row["id"] in kept_ids]
