"""Put a report together, and write it to a folder or send it to Weights & Biases."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mercury.atomic import replacing
from mercury.errors import MercuryError
from mercury.evaluation.report.formats import FORMATS, merge_tables
from mercury.evaluation.report.replies import differ_tables, samples_table, wrong_table
from mercury.evaluation.report.runs import Run, comparable_groups, select_baselines
from mercury.evaluation.report.selection import Selection, check_names, select
from mercury.evaluation.report.tables import Table, breakdown_tables, main_table, training_table
from mercury.evaluation.report.training_runs import TrainingRun


class Contents(NamedTuple):
    """What a report shows. The fields are the flags of `mercury report`."""

    baseline: str | None = None
    over: Sequence[str] = ()
    best: Sequence[str] = ()
    by: bool = False
    samples: int = 0
    wrong: bool = False
    differ: bool = False


def tables_of(runs: Sequence[Run], contents: Contents = Contents()) -> list[Table]:  # noqa: B008
    """Return a table for the training runs, and one for each task and data among the others."""
    check_names(runs, contents.over, contents.best)
    evaluations = [run for run in runs if not isinstance(run, TrainingRun)]
    for flag in ("baseline", "by", "samples", "wrong", "differ"):
        if getattr(contents, flag) and not evaluations:
            raise MercuryError(f"--{flag} is for evaluations, and these are training runs")
    baselines = select_baselines(evaluations, contents.baseline)
    tables = []
    for selection in _selections(runs, contents):
        if isinstance(selection.rows[0][0], TrainingRun):
            tables.append(training_table(selection))
            continue
        shown = [run for row in selection.rows for run in row]
        own_baselines = [run for run in shown if run in baselines]
        tables.append(main_table(selection, own_baselines))
        if contents.by:
            tables += breakdown_tables(shown, own_baselines)
        if contents.wrong:
            tables.append(wrong_table(shown, contents.samples or None))
        if contents.differ:
            tables += differ_tables(shown, own_baselines, contents.samples or None)
        if contents.samples and not (contents.wrong or contents.differ):
            tables.append(samples_table(shown, contents.samples))
    return tables


def write_report(
    runs: Sequence[Run], contents: Contents, tables: Sequence[Table], folder: Path
) -> list[Path]:
    """Write the tables in every format and the runs' plots to `folder`, and return the files."""
    # Matplotlib is slow to import, and a report that is only printed does not need it.
    from mercury.evaluation.report.plots import save_plots

    paths = []
    for table_format in FORMATS.values():
        path = folder / f"table.{table_format.suffix}"
        with replacing(path) as scratch:
            scratch.write_text(table_format.render(tables) + "\n", encoding="utf-8")
        paths.append(path)
    return paths + save_plots(_selections(runs, contents), folder)


def _selections(runs: Sequence[Run], contents: Contents) -> list[Selection]:
    """Return the rows of each table. A baseline that is named stays, even if it is not the best."""
    evaluations = [run for run in runs if not isinstance(run, TrainingRun)]
    kept = select_baselines(evaluations, contents.baseline) if contents.baseline else ()
    return [select(group, contents.over, contents.best, kept) for group in comparable_groups(runs)]


def send_to_wandb(project: str, tables: Sequence[Table], files: Sequence[Path]) -> None:
    """Log the tables, and the plots among the `files` of `write_report`, as one wandb run."""
    if importlib.util.find_spec("wandb") is None:
        raise MercuryError("--wandb needs the wandb package: pip install wandb")
    import wandb

    header, rows = merge_tables(tables)
    images = {path.stem: wandb.Image(str(path)) for path in files if path.suffix == ".png"}
    try:
        with wandb.init(project=project, job_type="report", dir=files[0].parent) as run:
            run.log({"results": wandb.Table([*header], rows, allow_mixed_types=True), **images})
    except wandb.Error as error:
        raise MercuryError(f"wandb: {error}") from error
