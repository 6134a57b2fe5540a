"""Put a report together, and write it to a folder or to Weights & Biases."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from mercury.atomic import replacing
from mercury.errors import MercuryError
from mercury.evaluation.report.formats import FORMATS, records
from mercury.evaluation.report.runs import Run, baselines, comparable
from mercury.evaluation.report.tables import Table, breakdowns, main_table, samples_table


def tables_of(
    runs: Sequence[Run], baseline: str | None = None, by: bool = False, samples: int = 0
) -> list[Table]:
    candidates, tables = baselines(runs, baseline), []
    for group in comparable(runs):
        tables.append(main_table(group, [run for run in group if run in candidates]))
        tables += breakdowns(group) if by else []
        tables += [samples_table(group, samples)] if samples else []
    return tables


def write_report(runs: Sequence[Run], tables: Sequence[Table], folder: Path) -> list[Path]:
    from mercury.evaluation.report.plots import draw

    paths = []
    for render, suffix in FORMATS.values():
        paths.append(folder / f"table.{suffix}")
        with replacing(paths[-1]) as scratch:
            scratch.write_text(render(tables) + "\n", encoding="utf-8")
    return paths + draw(comparable(runs), folder)


def send_to_wandb(project: str, tables: Sequence[Table], files: Sequence[Path]) -> None:
    if importlib.util.find_spec("wandb") is None:
        raise MercuryError("--wandb needs the wandb package: pip install wandb")
    import wandb

    header, rows = records(tables)
    images = {path.stem: wandb.Image(str(path)) for path in files if path.suffix == ".png"}
    try:
        with wandb.init(project=project, job_type="report", dir=files[0].parent) as run:
            run.log({"results": wandb.Table([*header], rows, allow_mixed_types=True), **images})
    except wandb.Error as error:
        raise MercuryError(f"wandb: {error}") from error
