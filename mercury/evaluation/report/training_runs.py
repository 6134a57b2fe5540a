"""Find training runs, and read their logs."""

import csv
import functools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mercury.checkpoint.training_summary import SUMMARY_FILE, training_summary
from mercury.errors import MercuryError, first_line
from mercury.evaluation.report.runs import Run

logger = logging.getLogger(__name__)

TRAINING = "training"  # This stands where an evaluation has its task.
_CHECKPOINT = "checkpoints/last.ckpt"
_SUMMARY = f"export/{SUMMARY_FILE}"
_LOGS = "logs/version_*/metrics.csv"

Curve = dict[int, float]  # a metric's value at each step that logged it


class TrainingRun(Run):
    """A training run as far as it has got. Its `results` are the last values that it logged.

    They go by an evaluation's names, such as `bound` and `accuracy`, and a metric of training
    keeps its prefix, as in `train/loss`.
    """

    def __init__(self, folder: Path) -> None:
        # A checkpoint may be newer than the export, or may have been left behind in a copy.
        has_checkpoint = (folder / _CHECKPOINT).exists()
        summary = training_summary(folder / _CHECKPOINT if has_checkpoint else folder / "export")
        if summary is None:
            raise MercuryError(f"{folder / _SUMMARY} is not the summary of a Mercury run")
        self.curves = _read_curves(folder, summary["steps"])
        last: dict[str, Any] = {name: curve[max(curve)] for name, curve in self.curves.items()}
        super().__init__(folder, last | {"task": TRAINING, "training": summary})

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return {"label": None, **self.training["settings"]}

    @property
    def is_finished(self) -> bool:
        """Whether its export is of its last step. A first release's export does not say."""
        exported = training_summary(self.folder / "export")
        if exported is None:
            return (self.folder / "export").exists()
        return exported["steps"] == self.training["steps"]


def training_folders(path: Path) -> list[Path]:
    """Return the folders of the training runs in `path` that have saved a step."""
    markers = [*path.rglob(_CHECKPOINT), *path.rglob(_SUMMARY)]
    return sorted({marker.parent.parent.resolve() for marker in markers})


def find_training_runs(paths: Iterable[Path]) -> list[Run]:
    """Return each training run in the folders `paths` once."""
    folders: list[Path] = []
    for path in paths:
        if not (found := training_folders(path)):
            raise MercuryError(f"no training run in {path} has saved a step")
        folders += found
    runs = [TrainingRun(folder) for folder in dict.fromkeys(folders)]
    for run in runs:
        if not run.is_finished:
            logger.warning("warning: %s is unfinished; its command resumes it", run.folder)
    return [*runs]


def _read_curves(folder: Path, last_step: int) -> dict[str, Curve]:
    """Return each metric up to `last_step`. What a resumed run logged again replaces the first."""
    curves: dict[str, Curve] = {}
    for path in sorted(folder.glob(_LOGS), key=lambda log: (len(log.parent.name), log.parent.name)):
        try:
            # A kill may have cut the last line.
            lines = [x for x in path.read_text("utf-8-sig").splitlines(True) if x.endswith("\n")]
            for row in csv.DictReader(lines):
                step = int(row.pop("step"))
                for column, value in row.items():
                    if value and step <= last_step:
                        curves.setdefault(_name_of(column), {})[step] = float(value)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise MercuryError(f"{path} is not a log of metrics: {first_line(error)}") from error
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def _name_of(column: str) -> str:
    """Return `bound` for `val/bound`, and `accuracy` for `val/TASK/accuracy`."""
    is_of_validation = column.startswith("val/") and not column.startswith("val/experts/")
    return column.rpartition("/")[2] if is_of_validation else column
