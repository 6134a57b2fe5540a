"""Show a reply while it is being generated, in a terminal or in a pipe."""

import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mercury.api import Generation, Update


def show_reply(updates: Iterator[Update]) -> None:
    """Show the draft as it is refined in a terminal, and the committed text anywhere else."""
    if sys.stdout.isatty():
        _show_live_draft(updates)
    else:
        _show_committed_text(updates)


def _show_committed_text(updates: Iterator[Update]) -> None:
    for update in updates:
        print(update.delta, end="", flush=True)
    print()


def show_passes(updates: Iterator[Update]) -> None:
    """Print the draft after each pass, leaving out the lines that were complete before it."""
    line_start = 0
    for number, update in enumerate(updates, 1):
        print(f"pass {number:>3}  {update.draft[line_start:]}".replace("\n", "⏎"))
        line_start = update.text.rfind("\n") + 1
    print(f"\n{update.text}")


def show_logprobs(generation: Generation) -> None:
    """Print a line for each token that has a log-probability, with any likeliest tokens."""
    for entry in generation.logprobs or ():
        others = "  ".join(f"{x.token!r} {x.logprob:.3f}" for x in entry.top_logprobs)
        print(f"{entry.logprob:8.3f}  {entry.token!r:16}  {others}".rstrip())


def _show_live_draft(updates: Iterator[Update]) -> None:
    """Redraw the draft in place after each pass, with the part that may still change in cyan."""
    console = Console()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for update in updates:
            draft = Text(update.draft)
            draft.stylize("cyan", len(update.text))
            # Only a screenful can be redrawn, so a long reply shows its end.
            lines = draft.wrap(console, console.width)[-max(console.height - 1, 1) :]
            live.update(Text("\n").join(lines), refresh=True)
    assert update.result is not None
    print(update.text)
    summary = f"{len(update.result.token_ids)} tokens in {update.result.forward_passes} passes"
    Console(stderr=True).print(summary, style="dim", highlight=False)
