"""`mercury sample` shows one reply on the screen as it is generated, or writes a file of them."""

import dataclasses
import hashlib
import io
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mercury.api import Generation, LanguageModel, Update
from mercury.api.loading import LoadOptions
from mercury.atomic import replacing
from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.cli.resumable import write_resumably
from mercury.cli.trace import trace_page
from mercury.data.columns import Columns
from mercury.data.examples import prompt_of
from mercury.data.files import find_files
from mercury.data.rows import Fields, field, json_line, key_of, read_rows
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.schema import Count, build

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SampleConfig(LoadOptions):
    """What `sample.py` answers, how it decodes, and where the replies go."""

    checkpoint: str
    decoding: dict[str, Any]
    prompt: str | None = None
    prompts: str | None = None
    prompt_column: str | None = None
    separator: str | None = None
    encoding: str | None = None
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
        for name, path in (("output", self.output), ("trace", self.trace)):
            if path and Path(path).is_dir():
                raise MercuryError(f"{name}={path} is a folder; give a file")
        inputs = [path.resolve() for path in find_files(self.prompts)] if self.prompts else []
        if self.output and Path(self.output).resolve() in inputs:
            raise MercuryError("output would overwrite the prompts; give another file")


class _PromptRow(NamedTuple):
    """A row of the input, whose fields are copied to the output, and its request."""

    fields: Fields
    request: Request


def run_job(job: Job) -> None:
    config = build(SampleConfig, with_grouped_options(job.values))
    lm = config.load(config.checkpoint)
    lm.warn_of_unread_variables(lm.options(**config.decoding))
    if config.prompt is not None and config.output is None:
        _show_reply(lm, config.prompt, config)
        return
    rows = _read_prompts(lm, config)
    if not config.output:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 under any locale.
        for line in _reply_lines(lm, rows, config.batch_size):
            print(line.decode(), end="")
        return
    write_resumably(
        Path(config.output),
        _identity(lm, rows),
        lambda num_done: _reply_lines(lm, rows[num_done:], config.batch_size),
    )
    logger.info("wrote %d rows to %s", len(rows), config.output)


def _read_prompts(lm: LanguageModel, config: SampleConfig) -> list[_PromptRow]:
    """Return every row with its request, so that a bad row is refused before any work is done."""
    options = lm.options(**config.decoding)
    columns = Columns(prompt=config.prompt_column)

    def parse(row: Fields) -> _PromptRow:
        suffix = field(row, "suffix")
        row_options = options
        if suffix is not None:
            row_options = lm.options(**config.decoding | {"suffix": suffix})
        request = lm.request(prompt_of(row, columns), row_options)
        return _PromptRow(_without_reply_fields(row), request)

    if config.prompts is None:
        return [parse({"prompt": config.prompt})]
    rows = read_rows(
        config.prompts, parse, columns.known(), config.separator, encoding=config.encoding
    )
    return list(rows)


def _without_reply_fields(row: Fields) -> Fields:
    """Rename the row's fields that the reply would overwrite. A `text` becomes the `prompt`."""
    taken = {field.name for field in dataclasses.fields(Generation)}
    is_prompt = "text" in row and not any(key_of(row, x) for x in Columns().known() - {"text"})
    renamed = {}
    for name, value in row.items():
        if name == "text" and is_prompt:
            name = "prompt"
        elif name in taken:
            while name in row:
                name = f"given_{name}"
        renamed[name] = value
    return renamed


def _reply_lines(lm: LanguageModel, rows: list[_PromptRow], batch_size: int) -> Iterator[bytes]:
    generations = lm.run([row.request for row in rows], batch_size)
    for row, generation in zip(rows, generations, strict=True):
        yield json_line({**row.fields, **dataclasses.asdict(generation)})


def _identity(lm: LanguageModel, rows: list[_PromptRow]) -> str:
    """Return a hash of all that the replies depend on."""
    digest = hashlib.sha256(repr((lm.fingerprint(), lm.config, lm.cache.kv_cache)).encode())
    for fields, request in rows:
        digest.update(json_line([fields, request.prompt, request.options.to_dict()]))
    return digest.hexdigest()


def _show_reply(lm: LanguageModel, prompt: str, config: SampleConfig) -> None:
    sequence, updates = lm.follow(prompt, config.decoding)
    if config.show == "passes":
        _show_passes(updates)
    elif sys.stdout.isatty():
        _show_live_draft(updates)
    else:
        _show_committed_text(updates)
    if sequence.options.response_format and sequence.finish_reason == "length":
        logger.warning("warning: the JSON is cut short; raise max_tokens")
    if config.trace:
        with replacing(Path(config.trace)) as path:
            path.write_text(trace_page(prompt, sequence), encoding="utf-8")


def _show_committed_text(updates: Iterator[Update]) -> None:
    for update in updates:
        print(update.delta, end="", flush=True)
    print()


def _show_passes(updates: Iterator[Update]) -> None:
    """Print the draft after each pass, leaving out the lines that were complete before it."""
    line_start = 0
    for number, update in enumerate(updates, 1):
        print(f"pass {number:>3}  {update.draft[line_start:]}".replace("\n", "⏎"))
        line_start = update.text.rfind("\n") + 1
    print(f"\n{update.text}")


def _show_live_draft(updates: Iterator[Update]) -> None:
    """Redraw the draft in place after each pass, with the part that may still change in cyan."""
    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        for update in updates:
            draft = Text(update.draft)
            draft.stylize("cyan", len(update.text))
            live.update(draft, refresh=True)
    assert update.result is not None
    print(update.text)
    summary = f"{len(update.result.token_ids)} tokens in {update.result.forward_passes} passes"
    Console(stderr=True).print(summary, style="dim", highlight=False)
