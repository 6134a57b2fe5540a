"""Tables of single replies: the first ones, the wrong ones, and those on which two runs differ."""

from collections.abc import Sequence

from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.evaluation.questions import row_key
from mercury.evaluation.report.runs import Run, differing_settings, label_of, nearest_baseline
from mercury.evaluation.report.tables import Column, Table, as_text, setting_columns, without_empty
from mercury.evaluation.results import SAMPLES
from mercury.evaluation.tasks import TASKS

_QUOTING_COLUMNS = ("question", "text", "gold", "note")
_PRIVATE_NOTE = "This task's text is left out, since replies quote its questions."


def samples_table(runs: Sequence[Run], count: int) -> Table:
    """Return the first `count` replies of each run, unless the task's questions are private."""
    if _is_private(runs[0]):
        return Table([], [_PRIVATE_NOTE])
    shown = {run: run.rows[:count] for run in runs}
    return Table(_reply_columns(shown, ("id", "question", "text", "gold", "correct")))


def wrong_table(runs: Sequence[Run], count: int | None) -> Table:
    """Return the replies that were graded as wrong: all, or the first `count` of each run."""
    wrong = {run: [row for row in _rows_of(run) if row.get("correct") is False] for run in runs}
    if not any(run.scores for run in runs):
        return Table([], [f"No reply is wrong or right in task={runs[0].results['task']}."])
    names = ["id", "question", "text", "answer", "gold", "note"]
    if any(row.get("sample") for run in runs for row in run.rows):
        names.insert(1, "sample")
    num_wrong, num_rows = sum(map(len, wrong.values())), sum(len(run.rows) for run in runs)
    notes = [f"{num_wrong} of {num_rows} replies are wrong."]
    if _is_private(runs[0]):
        names = [name for name in names if name not in _QUOTING_COLUMNS]
        notes.append(_PRIVATE_NOTE)
    return Table(_reply_columns({run: rows[:count] for run, rows in wrong.items()}, names), notes)


def differ_tables(runs: Sequence[Run], baselines: Sequence[Run], count: int | None) -> list[Table]:
    """Return, for each run, the rows on which it and its baseline get different verdicts.

    Two runs need no baseline. For a task that has no right answers, the texts are compared.
    """
    if len(runs) == 2 and len(baselines) != 1:
        baselines = runs[:1]
    if len(runs) < 2 or not baselines:
        raise MercuryError(
            f"--differ compares two runs on the same data, or several with a --baseline;"
            f" task={runs[0].results['task']} has {len(runs)}"
        )
    pairs = [(nearest_baseline(run, baselines), run) for run in runs if run not in baselines]
    return [_differ_table(first, second, count) for first, second in pairs if first is not None]


def _differ_table(first: Run, second: Run, count: int | None) -> Table:
    of_first = {row_key(row): row for row in _rows_of(first)}
    shared = [(of_first[row_key(x)], x) for x in _rows_of(second) if row_key(x) in of_first]
    compared = "correct" if first.scores else "text"
    differing = [(a, b) for a, b in shared if a.get(compared) != b.get(compared)]
    names = differing_settings([first, second])
    a_name, b_name = (label_of(run, names) or run.folder.name for run in (first, second))
    notes = [
        f"A is {a_name}. B is {b_name}. They differ on {len(differing)} of {len(shared)} rows."
    ]
    if first.scores:
        only_a = sum(a["correct"] for a, _ in differing)
        notes.append(f"Only A is right on {only_a}, and only B on {len(differing) - only_a}.")
    hidden = _QUOTING_COLUMNS if _is_private(first) else ()
    shown = differing[:count]
    columns = [
        Column(name, [as_text(a.get(name)) for a, _ in shown])
        for name in ("id", "question", "gold")
        if name not in hidden
    ]
    columns += [
        Column(f"{name} {letter}", [as_text(pair[side].get(name)) for pair in shown])
        for side, letter in enumerate("AB")
        for name in ("text", "correct")
        if name not in hidden
    ]
    return Table(without_empty(columns), [*notes, _PRIVATE_NOTE] if hidden else notes)


def _reply_columns(shown: dict[Run, list[Fields]], names: Sequence[str]) -> list[Column]:
    settings = ["task", "label", *differing_settings(list(shown))]
    columns = setting_columns([run for run, rows in shown.items() for _ in rows], settings)
    rows = [row for of_run in shown.values() for row in of_run]
    columns += [Column(name, [as_text(row.get(name)) for row in rows]) for name in names]
    return without_empty(columns)


def _rows_of(run: Run) -> list[Fields]:
    if not run.rows:
        raise MercuryError(f"{run.folder} has no {SAMPLES}, so its replies cannot be shown")
    return run.rows


def _is_private(run: Run) -> bool:
    return getattr(TASKS.get(run.results["task"]), "private", False)
