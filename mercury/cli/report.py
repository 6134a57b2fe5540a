"""`mercury report`."""

import argparse
import sys
from pathlib import Path

from mercury.errors import MercuryError
from mercury.schema import Index, check

_EXAMPLES = """examples:
  mercury report runs/sweep
  mercury report runs/sweep runs/baseline --output runs/report
  mercury report runs/sweep --baseline refinement_steps=16 --format latex"""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "mercury report",
        description="Merge evaluations into tables and plots.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("run_dir", nargs="+", type=Path, help="searched for results.json files")
    add("--baseline", help="a run's folder, or name=value (default: the autoregressive runs)")
    add("--format", choices=["markdown", "csv", "latex"], default="markdown", help="to print")
    add("--output", type=Path, metavar="FOLDER", help="for the table in each format, and the plots")
    add("--by", action="store_true", help="break scores down by a task's groups")
    add("--samples", type=int, default=0, metavar="N", help="show each run's first replies")
    add("--wandb", metavar="PROJECT", help="also send what --output gets to Weights & Biases")
    chosen = parser.parse_args(arguments)
    if chosen.wandb and not chosen.output:
        raise MercuryError("--wandb sends what --output writes; give that too")

    if chosen.output and chosen.output.is_file():
        raise MercuryError(f"--output {chosen.output} is a file; give a folder")

    from mercury.evaluation.report import publish
    from mercury.evaluation.report.formats import FORMATS
    from mercury.evaluation.report.runs import find_runs
    from mercury.evaluation.results import UNFINISHED

    for path in sorted(p for place in chosen.run_dir for p in place.rglob(UNFINISHED)):
        print(f"warning: {path.parent} is unfinished; its command resumes it", file=sys.stderr)
    runs, samples = find_runs(chosen.run_dir), check("--samples", chosen.samples, Index)
    tables = publish.tables_of(runs, chosen.baseline, chosen.by, samples)
    print(FORMATS[chosen.format][0](tables))
    if chosen.output:
        files = publish.write_report(runs, tables, chosen.output)
        print(f"wrote {', '.join(path.name for path in files)} in {chosen.output}", file=sys.stderr)
        if chosen.wandb:
            publish.send_to_wandb(chosen.wandb, tables, files)
