"""`mercury report`."""

import argparse
from pathlib import Path

from mercury.evaluation.report import find_results, report


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("mercury report", description="Tabulate evaluations.")
    parser.add_argument("run_dir", nargs="+", type=Path, help="searched for results.json files")
    print(report(find_results(parser.parse_args(arguments).run_dir)))
