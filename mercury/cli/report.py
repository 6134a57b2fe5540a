"""`mercury report` merges evaluations, or training runs, into tables and plots."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mercury.errors import MercuryError
from mercury.schema import Index, check

if TYPE_CHECKING:
    from mercury.evaluation.report.runs import Run

logger = logging.getLogger(__name__)

_EXAMPLES = """examples:
  mercury report runs/sweep
  mercury report runs/sweep --over seed --best optimizer.lr
  mercury report runs/a runs/b --differ
  mercury report runs/sweep runs/baseline --output runs/report
  mercury report runs/sweep --baseline refinement_steps=16 --format latex"""


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    if options.wandb and not options.output:
        raise MercuryError("--wandb sends what --output writes; give that too")
    if options.output and options.output.is_file():
        raise MercuryError(f"--output {options.output} is a file; give a folder")

    # These are imported after parsing, so that `--help` is quick.
    from mercury.evaluation.report import publish
    from mercury.evaluation.report.formats import FORMATS

    runs = _find(options.run_dir, options.training)
    check("--samples", options.samples, Index)
    contents = publish.Contents(*(getattr(options, flag) for flag in publish.Contents._fields))
    tables = publish.tables_of(runs, contents)
    print(FORMATS[options.format].render(tables))
    if options.output:
        files = publish.write_report(runs, contents, tables, options.output)
        logger.info("wrote %s in %s", ", ".join(path.name for path in files), options.output)
        if options.wandb:
            publish.send_to_wandb(options.wandb, tables, files)


def _find(paths: list[Path], training: bool) -> list["Run"]:
    """Return the evaluations in each path, or its training runs if it has none."""
    from mercury.evaluation.report.runs import find_runs
    from mercury.evaluation.report.training_runs import find_training_runs, training_folders
    from mercury.evaluation.results import RESULTS, UNFINISHED

    for marker in sorted(path for folder in paths for path in folder.rglob(UNFINISHED)):
        logger.warning("warning: %s is unfinished; its command resumes it", marker.parent)
    of_training = [
        path
        for path in paths
        if training or (training_folders(path) and not any(path.rglob(RESULTS)))
    ]
    return find_training_runs(of_training) + find_runs(x for x in paths if x not in of_training)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mercury report",
        description="Merge evaluations, or training runs, into tables and plots.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("run_dir", nargs="+", type=Path, help="folders to search for runs")
    add("--training", action="store_true", help="show training runs, even beside evaluations")
    repeated: Any = {"action": "append", "default": [], "metavar": "SETTING"}
    add("--over", **repeated, help="give the mean of the runs that differ only in this setting")
    add("--best", **repeated, help="show only the best value of this setting")
    add("--wrong", action="store_true", help="show the replies that were graded as wrong")
    add("--differ", action="store_true", help="show the rows on which two runs disagree")
    add("--baseline", help="a run's folder, or name=value (default: the autoregressive runs)")
    add("--format", choices=["markdown", "csv", "latex"], default="markdown", help="what to print")
    add("--output", type=Path, metavar="FOLDER", help="write the plots, and tables in each format")
    add("--by", action="store_true", help="break scores down by a task's groups")
    add("--samples", type=int, default=0, metavar="N", help="show each run's first N replies")
    add("--wandb", metavar="PROJECT", help="also send what --output writes to Weights & Biases")
    return parser
