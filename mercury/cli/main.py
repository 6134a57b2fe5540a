"""`mercury COMMAND ...`. Bad input ends here, as one line and a non-zero exit."""

import importlib
import io
import itertools
import os
import re
import sys
from collections.abc import Sequence

import mercury
from mercury.cli.configs import CONF
from mercury.cli.help import help_page
from mercury.errors import MercuryError, unknown
from mercury.logs import log_to_stderr

_COMMANDS = {
    "data": "show what a run would train on",
    "train": "train a model and export it",
    "sample": "generate text from an export",
    "evaluate": "score an export or saved predictions on a task",
    "serve": "answer OpenAI's and Mercury's API, with a playground",
    "tune": "save the fastest decoding that keeps a task's accuracy",
    "calibrate": "fit an export's temperature schedule",
    "report": "merge evaluations into tables and plots",
    "lm-eval": "run a task of lm-evaluation-harness",
    "bench": "time the engine on a preset or a checkpoint",
    "info": "print what a preset or a checkpoint costs",
    "export": "write a copy of a model as an export, in any precision",
    "export-triton": "write a model repository for Triton Inference Server",
}

_FLAG = re.compile("--(prompt|suffix|stop|api.key)")
_EXAMPLES = """
  mercury train experiment=quickstart run_dir=runs/a
  mercury sample checkpoint=runs/a/export --prompt "Any text" refinement_steps=4
  mercury serve runs/a/export"""


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(
            "usage: mercury COMMAND [name=value ...]   (mercury COMMAND --help has its options)\n"
        )
        print("\n".join(f"  {command:15}{purpose}" for command, purpose in _COMMANDS.items()))
        print(_EXAMPLES)
    elif name == "--version":
        print(mercury.__version__)
    else:
        run(name, arguments)


def run(name: str, arguments: Sequence[str] | None = None) -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what a locale cannot
        sys.stdout.reconfigure(errors="replace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if name not in _COMMANDS:
            raise unknown("command", name, _COMMANDS)
        stem, given = name.replace("-", "_"), list(sys.argv[1:] if arguments is None else arguments)
        if _asks_for_help(given) and (CONF / f"{stem}.yaml").exists():
            print(help_page(stem, given))
        else:
            importlib.import_module(f"mercury.cli.{stem}").main(given)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MercuryError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _asks_for_help(arguments: list[str]) -> bool:
    """After a flag such as --prompt, the word is the user's text."""
    pairs = itertools.pairwise(["", *arguments])
    return any(word in ("-h", "--help") and not _FLAG.fullmatch(before) for before, word in pairs)
