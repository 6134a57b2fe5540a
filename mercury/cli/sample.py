"""`mercury sample` shows one reply on the screen as it is generated, or writes a file of them."""

import dataclasses
import hashlib
import io
import logging
import math
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mercury.api import Generation, LanguageModel
from mercury.api.loading import LoadOptions
from mercury.api.outputs import generation_of
from mercury.atomic import replacing
from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.cli.resumable import write_resumably
from mercury.cli.screen import show_logprobs, show_passes, show_reply
from mercury.cli.trace import trace_page
from mercury.data.columns import Columns
from mercury.data.files import find_files, read_standard_input
from mercury.data.records import prompt_of
from mercury.data.rows import Fields, field, json_line, key_of, read_rows
from mercury.engine.request import Request
from mercury.engine.sequence import TokenLogprob
from mercury.errors import MercuryError
from mercury.schema import Count, build, check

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
            raise MercuryError('give either --prompt "text" or prompts=FILE, or pipe a prompt in')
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
    config = build(SampleConfig, _with_piped_prompt(with_grouped_options(job.values)))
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


def _with_piped_prompt(values: dict[str, Any]) -> dict[str, Any]:
    """Take standard input, less its last line break, as the prompt if the command names none."""
    is_piped = sys.stdin is not None and sys.stdin.readable() and not sys.stdin.isatty()
    has_prompt = values.get("prompt") is not None or values.get("prompts") is not None
    if has_prompt or not is_piped or values.get("checkpoint") is None:
        return values
    text = read_standard_input(check("encoding", values.get("encoding"), str | None))
    return values | {"prompt": text.removesuffix("\n") or None}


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
        return _PromptRow(row, request)

    if config.prompts is None:
        return [parse({"prompt": config.prompt})]
    rows = read_rows(
        config.prompts, parse, columns.known(), config.separator, encoding=config.encoding
    )
    return list(rows)


def _reply_fields(generation: Generation) -> Fields:
    """Return a reply's fields, with those that only some replies have if this one does."""
    names = "text", "token_ids", "finish_reason", "forward_passes"
    fields = {name: getattr(generation, name) for name in names}
    if generation.reasoning_content or generation.tool_calls:
        fields["reasoning_content"] = generation.reasoning_content
        fields["content"] = generation.content
        fields["tool_calls"] = [call._asdict() for call in generation.tool_calls]
    if generation.logprobs is not None:
        fields["logprobs"] = list(map(_logprob_fields, generation.logprobs))
    return fields


def _logprob_fields(entry: TokenLogprob) -> Fields:
    """A token of no probability, such as the mask, is left out, since JSON has no infinity."""
    fields = {"token": entry.token, "token_id": entry.token_id, "logprob": entry.logprob}
    others = [_logprob_fields(x) for x in entry.top_logprobs if math.isfinite(x.logprob)]
    return fields | {"top_logprobs": others} if others else fields


def _without_reply_fields(row: Fields, taken: Collection[str]) -> Fields:
    """Rename the row's fields that the reply would overwrite. A `text` becomes the `prompt`."""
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
        reply = _reply_fields(generation)
        yield json_line({**_without_reply_fields(row.fields, reply), **reply})


def _identity(lm: LanguageModel, rows: list[_PromptRow]) -> str:
    """Return a hash of all that the replies depend on."""
    digest = hashlib.sha256(repr((lm.fingerprint(), lm.config, lm.cache.kv_cache)).encode())
    for fields, request in rows:
        digest.update(json_line([fields, request.prompt, request.options.to_dict()]))
    return digest.hexdigest()


def _show_reply(lm: LanguageModel, prompt: str, config: SampleConfig) -> None:
    sequence, updates = lm.follow(prompt, config.decoding)
    if config.show == "passes":
        show_passes(updates)
    else:
        show_reply(updates)
    show_logprobs(generation_of(sequence))
    if sequence.options.response_format and sequence.finish_reason == "length":
        logger.warning("warning: the JSON is cut short; raise max_tokens")
    if config.trace:
        with replacing(Path(config.trace)) as path:
            path.write_text(trace_page(prompt, sequence), encoding="utf-8")
