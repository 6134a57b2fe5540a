"""Put a report together, and write it to a folder or send it to Weights & Biases."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from mercury.atomic import replacing
from mercury.errors import MercuryError
from mercury.evaluation.report.formats import FORMATS, merge_tables
from mercury.evaluation.report.runs import Run, comparable_groups, select_baselines
from mercury.evaluation.report.tables import Table, breakdown_tables, main_table, samples_table


def tables_of(
    runs: Sequence[Run], baseline: str | None = None, by: bool = False, samples: int = 0
) -> list[Table]:
    """Return a table for each task and data among `runs`.

    The arguments are the flags of `mercury report`: `by` adds the scores by the task's groups, and
    `samples` adds that many replies of each run.
    """
    baselines = select_baselines(runs, baseline)
    tables = []
    for group in comparable_groups(runs):
        own_baselines = [run for run in group if run in baselines]
        tables.append(main_table(group, own_baselines))
        if by:
            tables += breakdown_tables(group, own_baselines)
        if samples:
            tables.append(samples_table(group, samples))
    return tables


def write_report(runs: Sequence[Run], tables: Sequence[Table], folder: Path) -> list[Path]:
    """Write the tables in every format and the runs' plots to `folder`, and return the files."""
    # Matplotlib is slow to import, and a report that is only printed does not need it.
    from mercury.evaluation.report.plots import save_plots

    paths = []
    for table_format in FORMATS.values():
        path = folder / f"table.{table_format.suffix}"
        with replacing(path) as scratch:
            scratch.write_text(table_format.render(tables) + "\n", encoding="utf-8")
        paths.append(path)
    return paths + save_plots(comparable_groups(runs), folder)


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
