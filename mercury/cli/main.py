"""The entry point of `mercury COMMAND ...`. Bad input ends here, as one line and a failing exit."""

import io
import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence

import mercury
from mercury.cli.commands import COMMANDS
from mercury.cli.configs import CONF
from mercury.cli.help import help_page
from mercury.errors import MercuryError, out_of_memory_explained, unknown
from mercury.logs import log_to_stderr

_USAGE = """usage: mercury COMMAND [name=value ...]   (mercury COMMAND --help has its options)

{commands}

  mercury train experiment=quickstart run_dir=runs/a
  mercury sample checkpoint=runs/a/export --prompt "Any text" refinement_steps=4
  mercury serve runs/a/export"""

_HELP_FLAGS = ("-h", "--help")
_TEXT_FLAG = re.compile("--(prompt|system|suffix|stop|api.key)")
# A shell reports 128 plus the number of the signal that ended a process. Windows has no SIGPIPE.
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_BROKEN_PIPE = 141


def main() -> None:
    """Run the command that `sys.argv` names."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _HELP_FLAGS:
        lines = [f"  {key:15}{command.summary}" for key, command in COMMANDS.items()]
        print(_USAGE.format(commands="\n".join(lines)))
    elif name == "--version":
        print(mercury.__version__)
    else:
        run(name, arguments)


def run(name: str, arguments: Sequence[str] | None = None) -> None:
    """Run the command `name` with `arguments`, which default to those of the process."""
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what a locale cannot encode.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _dispatch(name, list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python flushes stdout again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_EXIT_BROKEN_PIPE)
    except (MercuryError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


def _dispatch(name: str, arguments: list[str]) -> None:
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    config_name = name.replace("-", "_")
    # A command with no config file does not use Hydra, and prints its own help.
    if _asks_for_help(arguments) and (CONF / f"{config_name}.yaml").exists():
        print(help_page(config_name, arguments))
    else:
        with out_of_memory_explained(COMMANDS[name].memory_advice):
            COMMANDS[name].run(config_name, arguments)


def _asks_for_help(arguments: list[str]) -> bool:
    """After a flag such as --prompt, the word "--help" is the user's text."""
    return any(
        word in _HELP_FLAGS and not _TEXT_FLAG.fullmatch(previous)
        for previous, word in itertools.pairwise(["", *arguments])
    )
