"""`mercury evaluate`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.verbatim import take_verbatim
from mercury.errors import MercuryError
from mercury.schema import build

if TYPE_CHECKING:
    from mercury.evaluation.config import EvaluationConfig
    from mercury.evaluation.hosts import Hosts
    from mercury.evaluation.report.runs import Run


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, TEXT_OPTIONS)
    # A row names only what it changes, so any other option of its task is a new key.
    arguments = [re.sub(r"^(?=rows\.\w+\.task\.)", "++", argument) for argument in arguments]
    jobs = _Jobs(typed, [argument.partition("=")[0] for argument in arguments])
    try:
        launch("evaluate", arguments, jobs.run)
    finally:
        jobs.finish()


class _Jobs:
    """What the jobs of one command share: the loaded model, and the table at the end."""

    def __init__(self, typed: dict[str, Any], named: list[str]) -> None:
        self._typed, self._named = typed, named
        self._hosts: Hosts | None = None
        self._finished: list[Run] = []

    def run(self, job: Job) -> None:
        from mercury.evaluation.hosts import Hosts
        from mercury.evaluation.report.runs import Run
        from mercury.evaluation.run import evaluate

        self._hosts = self._hosts or Hosts()
        failures = []
        for config in list(self._configs(job)):  # a bad row is refused before any is run
            try:
                results = evaluate(config, self._hosts)
            except MercuryError as error:
                failures.append(f"row {config.label}: {error}" if config.label else str(error))
                continue
            if count := results.get("prompts_too_long"):
                _say(f"warning: {count} prompts exceed the context and count as wrong")
            if count := results.get("rows_too_long"):
                _say(f"warning: {count} rows exceed the context and were left out")
            _say(f"wrote {config.run_dir}")
            self._finished.append(Run(Path(config.run_dir), results))
        if failures:
            raise MercuryError("; ".join(failures))

    def _configs(self, job: Job) -> Iterator["EvaluationConfig"]:
        from mercury.evaluation.config import EvaluationConfig

        shared = {**job.values, **self._typed}
        rows = shared.pop("rows") or {"": {}}
        if not isinstance(rows, dict) or not all(isinstance(x, dict | None) for x in rows.values()):
            raise MercuryError("rows must map each row's name to its options")
        if all(own is None for own in rows.values()):
            raise MercuryError("every row of the table is left out")
        for label, own in rows.items():
            if own is not None:
                for name in (name for name in self._named if name.partition(".")[0] in own):
                    raise MercuryError(f"this table's rows set {name}; write rows.{label}.{name}")
                folder = str(job.run_dir() / str(label))
                values = {**shared, **own, "run_dir": folder, "label": str(label) or None}
                yield build(EvaluationConfig, with_grouped_options(values))

    def finish(self) -> None:
        if self._hosts is not None:
            self._hosts.close()
        if self._finished:
            from mercury.evaluation.report.formats import markdown
            from mercury.evaluation.report.publish import tables_of

            first = self._finished[0]
            baseline = str(first.folder) if first.results.get("label") else None
            print(markdown(tables_of(self._finished, baseline, by=len(self._finished) == 1)))


def _say(message: str) -> None:
    print(message, file=sys.stderr)
