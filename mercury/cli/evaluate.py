"""`mercury evaluate` scores a checkpoint, a server or saved predictions on a task.

One command may run several evaluations: the jobs of a sweep, and within each job the `rows` of a
table. They share a loaded model where they can, and one table at the end shows them all. The
evaluation package is imported late, so that a misspelt option is answered without PyTorch.
"""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mercury.cli.arguments import take_text_options
from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.errors import MercuryError
from mercury.schema import build

if TYPE_CHECKING:
    from mercury.evaluation.executors import ExecutorCache
    from mercury.evaluation.report.runs import Run

logger = logging.getLogger(__name__)

_ROW_TASK_OPTION = re.compile(r"rows\.\w+\.task\.")


def main(arguments: list[str]) -> None:
    texts, arguments = take_text_options(arguments, TEXT_OPTIONS)
    # A row lists only what it changes, so to Hydra any other option of its task is a new key.
    arguments = [f"++{item}" if _ROW_TASK_OPTION.match(item) else item for item in arguments]
    evaluations = _Evaluations(texts, [argument.partition("=")[0] for argument in arguments])
    try:
        launch("evaluate", arguments, evaluations.run_job)
    finally:
        evaluations.finish()


class _Evaluations:
    """The state that the jobs of one command share: the loaded model, and the finished runs."""

    def __init__(self, texts: dict[str, Any], typed_keys: list[str]) -> None:
        self._texts = texts
        self._typed_keys = typed_keys
        self._executors: ExecutorCache | None = None
        self._runs: list[Run] = []

    def run_job(self, job: Job) -> None:
        """Evaluate each row. If one fails, the others still run, and the errors are raised last."""
        from mercury.evaluation.config import EvaluationConfig
        from mercury.evaluation.executors import ExecutorCache
        from mercury.evaluation.report.runs import Run
        from mercury.evaluation.run import evaluate

        # Every config is built first, so that a bad row is refused before any row runs.
        configs = [build(EvaluationConfig, values) for values in self._row_values(job)]
        if self._executors is None:
            self._executors = ExecutorCache()
        failures = []
        for config in configs:
            try:
                results = evaluate(config, self._executors)
            except MercuryError as error:
                failures.append(f"row {config.label}: {error}" if config.label else str(error))
                continue
            if count := results.get("prompts_too_long"):
                logger.warning("warning: %d prompts exceed the context and count as wrong", count)
            if count := results.get("rows_too_long"):
                logger.warning("warning: %d rows exceed the context and were left out", count)
            logger.info("wrote %s", config.run_dir)
            self._runs.append(Run(Path(config.run_dir), results))
        if failures:
            raise MercuryError("; ".join(failures))

    def _row_values(self, job: Job) -> list[dict[str, Any]]:
        """Return the options of each row. A job that is not a table has one row, with no label."""
        shared = job.values | self._texts
        rows = shared.pop("rows") or {"": {}}
        if not isinstance(rows, dict) or not all(
            isinstance(row, dict | None) for row in rows.values()
        ):
            raise MercuryError("rows must map each row's name to its options")
        rows = {str(label): row for label, row in rows.items() if row is not None}
        if not rows:
            raise MercuryError("every row of the table is left out")
        values = []
        for label, row in rows.items():
            for key in self._typed_keys:
                if key.partition(".")[0] in row:  # The row would silently override the user.
                    raise MercuryError(f"this table's rows set {key}; write rows.{label}.{key}")
            location = {"run_dir": str(job.run_dir() / label), "label": label or None}
            values.append(with_grouped_options(shared | row | location))
        return values

    def finish(self) -> None:
        """Stop any workers, and print the table of the runs that finished."""
        if self._executors is not None:
            self._executors.close()
        if not self._runs:
            return
        from mercury.evaluation.report.formats import markdown
        from mercury.evaluation.report.publish import Contents, tables_of

        first = self._runs[0]
        # The other rows of a table are compared with its first row.
        baseline = str(first.folder) if first.results.get("label") else None
        print(markdown(tables_of(self._runs, Contents(baseline, by=len(self._runs) == 1))))
