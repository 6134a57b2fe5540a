"""`mercury evaluate`."""

import sys
from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.verbatim import take_verbatim
from mercury.evaluation.report import report
from mercury.schema import build, given


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, ["suffix", "stop"])
    finished: list[dict[str, Any]] = []
    try:
        launch("evaluate", arguments, lambda job: finished.append(_evaluate(job, typed)))
    finally:
        if finished:
            print(report(finished))


def _evaluate(job: Job, typed: dict[str, Any]) -> dict[str, Any]:
    from mercury.evaluation.run import EvaluationConfig, evaluate
    from mercury.sampling.options import OPTION_NAMES

    values = {**job.values, **typed, "run_dir": str(job.run_dir())}
    decoding = given({name: values.pop(name) for name in OPTION_NAMES})
    results = evaluate(build(EvaluationConfig, {**values, "decoding": decoding}))
    if count := results.get("prompts_too_long"):
        print(f"warning: {count} prompts exceed the context and count as wrong", file=sys.stderr)
    if count := results.get("rows_too_long"):
        print(f"warning: {count} rows exceed the context and were left out", file=sys.stderr)
    print(f"wrote {job.run_dir()}", file=sys.stderr)
    return results
