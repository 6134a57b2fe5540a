"""Generate for `mercury sample`: one reply to the screen, or a file of them."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mercury.api import LanguageModel, Update, load
from mercury.api.loading import LoadOptions
from mercury.atomic import replacing
from mercury.cli.trace import trace_page
from mercury.data.examples import Columns, prompt_of
from mercury.data.files import find_files
from mercury.data.rows import Fields, field, read_rows
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.schema import Count


@dataclasses.dataclass(frozen=True)
class SampleConfig(LoadOptions):
    checkpoint: str
    decoding: dict[str, Any]
    prompt: str | None = None
    prompts: str | None = None
    prompt_column: str | None = None
    output: str | None = None
    trace: str | None = None
    show: Literal["auto", "passes"] = "auto"
    batch_size: Count = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.prompt is None) == (self.prompts is None):
            raise MercuryError('give either --prompt "text" or prompts=FILE')
        if self.show == "passes" and (self.prompts or self.output):
            raise MercuryError("show=passes is for one prompt with no output file")
        if self.trace and (self.prompts or self.output):
            raise MercuryError("trace is for one prompt with no output file")
        for name in ("output", "trace"):
            if (path := getattr(self, name)) and Path(path).is_dir():
                raise MercuryError(f"{name}={path} is a folder; give a file")
        inputs = map(Path.resolve, find_files(self.prompts) if self.prompts else [])
        if self.output and Path(self.output).resolve() in inputs:
            raise MercuryError("output would overwrite the prompts; give another file")


def write_replies(config: SampleConfig) -> None:
    lm = load(config.checkpoint, **config.load_options())
    options = lm.options(**config.decoding)
    if config.prompt is not None and config.output is None:
        reply, updates = lm.follow(config.prompt, config.decoding)
        live = _show_live if sys.stdout.isatty() else _show_text
        (_show_passes if config.show == "passes" else live)(updates)
        if options.response_format and reply.finish_reason == "length":
            print("warning: the JSON is cut short; raise max_tokens", file=sys.stderr)
        if config.trace:
            with replacing(Path(config.trace)) as scratch:
                scratch.write_text(trace_page(config.prompt, reply), encoding="utf-8")
        return

    columns = Columns(prompt=config.prompt_column)

    def prepared(row: Fields) -> tuple[Fields, Request]:
        # A document of a text file has only `text`, where the reply is about to go.
        kept = {"prompt": row["text"]} if list(row) == ["text"] else row
        suffix = field(row, "suffix")
        own = options if suffix is None else lm.options(**{**config.decoding, "suffix": suffix})
        return kept, lm.request(prompt_of(row, columns), own)

    if config.prompts is None:
        rows = [prepared({"prompt": config.prompt})]
    else:
        rows = list(read_rows(config.prompts, prepared, columns.known()))
    _write_rows(lm, rows, config)


def _write_rows(
    lm: LanguageModel, rows: Sequence[tuple[Fields, Request]], config: SampleConfig
) -> None:
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if config.output:
            scratch = stack.enter_context(replacing(Path(config.output)))
            file = stack.enter_context(scratch.open("w", encoding="utf-8"))
        replies = lm.run([request for _, request in rows], config.batch_size)
        for (row, _), reply in zip(rows, replies, strict=True):
            print(json.dumps({**row, **dataclasses.asdict(reply)}, default=str), file=file)
    if config.output:
        print(f"wrote {len(rows)} rows to {config.output}", file=sys.stderr)


def _show_text(updates: Iterator[Update]) -> None:
    for update in updates:
        print(update.delta, end="", flush=True)
    print()


def _show_passes(updates: Iterator[Update]) -> None:
    """A line per pass, from the line of the reply that was still open."""
    start = 0
    for number, update in enumerate(updates, 1):
        print(f"pass {number:>3}  {update.draft[start:]}".replace("\n", "⏎"))
        start = update.text.rfind("\n") + 1
    print(f"\n{update.text}")


def _show_live(updates: Iterator[Update]) -> None:
    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        for update in updates:
            draft = Text(update.draft)
            draft.stylize("cyan", len(update.text))
            live.update(draft, refresh=True)
    assert update.result is not None
    print(update.text)
    tokens, passes = len(update.result.token_ids), update.result.forward_passes
    Console(stderr=True).print(f"{tokens} tokens in {passes} passes", style="dim", highlight=False)
