"""`mercury lm-eval` runs lm-evaluation-harness's own command line with `--model mercury`."""

import importlib.util
import sys

from mercury.errors import MercuryError

_HELP = """Run a task of lm-evaluation-harness. It takes the options of `lm-eval run --help`.

  mercury lm-eval --model_args checkpoint=runs/a/export,refinement_steps=8 --tasks hellaswag

--model_args takes the options of loading and of decoding, and bound and noise_samples."""


def main(arguments: list[str]) -> None:
    if not arguments or "-h" in arguments or "--help" in arguments:
        print(_HELP)
        return
    if importlib.util.find_spec("lm_eval") is None:
        raise MercuryError("this command needs its extra: pip install '.[lm-eval]'")
    from lm_eval.__main__ import cli_evaluate

    importlib.import_module("mercury.evaluation.harness")  # This registers the model's name.
    if not any(argument.startswith("--device") for argument in arguments):
        arguments = ["--device", "auto", *arguments]
    original_argv = sys.argv
    sys.argv = ["lm-eval", "run", "--model", "mercury", *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = original_argv
