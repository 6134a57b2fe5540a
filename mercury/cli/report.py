"""`mercury report` merges finished evaluations into tables and plots."""

import argparse
import logging
from pathlib import Path

from mercury.errors import MercuryError
from mercury.schema import Index, check

logger = logging.getLogger(__name__)

_EXAMPLES = """examples:
  mercury report runs/sweep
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
    from mercury.evaluation.report.runs import find_runs
    from mercury.evaluation.results import UNFINISHED

    for marker in sorted(path for folder in options.run_dir for path in folder.rglob(UNFINISHED)):
        logger.warning("warning: %s is unfinished; its command resumes it", marker.parent)
    runs = find_runs(options.run_dir)
    num_samples = check("--samples", options.samples, Index)
    tables = publish.tables_of(runs, options.baseline, options.by, num_samples)
    print(FORMATS[options.format].render(tables))
    if options.output:
        files = publish.write_report(runs, tables, options.output)
        logger.info("wrote %s in %s", ", ".join(path.name for path in files), options.output)
        if options.wandb:
            publish.send_to_wandb(options.wandb, tables, files)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mercury report",
        description="Merge evaluations into tables and plots.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("run_dir", nargs="+", type=Path, help="folders to search for results.json files")
    add("--baseline", help="a run's folder, or name=value (default: the autoregressive runs)")
    add("--format", choices=["markdown", "csv", "latex"], default="markdown", help="what to print")
    add("--output", type=Path, metavar="FOLDER", help="write the plots, and tables in each format")
    add("--by", action="store_true", help="break scores down by a task's groups")
    add("--samples", type=int, default=0, metavar="N", help="show each run's first N replies")
    add("--wandb", metavar="PROJECT", help="also send what --output writes to Weights & Biases")
    return parser
