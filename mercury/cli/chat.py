"""`mercury chat` holds a conversation in the terminal, and shows each reply as it is refined."""

import contextlib
import dataclasses
import importlib
import logging
import shlex
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from mercury.api import LanguageModel
from mercury.api.loading import LoadOptions
from mercury.api.outputs import generation_of, updates_of
from mercury.cli.arguments import take_text_options
from mercury.cli.configs import format_value
from mercury.cli.launch import Job
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.screen import show_logprobs, show_reply
from mercury.engine.options import decoding_options
from mercury.engine.request import PromptTooLongError
from mercury.errors import MercuryError, unknown
from mercury.schema import Count, build
from mercury.text.chat import Message

logger = logging.getLogger(__name__)

_COMMANDS = {
    "/set": "change decoding options, as in /set refinement_steps=8 temperature=0; null unsets one",
    "/options": "show the decoding options",
    "/system": "set the system prompt to the rest of the line",
    "/retry": "answer the last message again",
    "/undo": "forget the last message and its reply",
    "/clear": "forget all messages but the system prompt",
    "/help": "show this list",
    "/quit": "leave, as Ctrl-D does",
}
_FENCE = '"""'
_KEYS = f"""Ctrl-C stops a reply. To send several lines, put them between lines of {_FENCE}.
Start a message with // if it must begin with /."""


@dataclasses.dataclass(frozen=True)
class ChatConfig(LoadOptions):
    """The model that `mercury chat` loads, and the settings with which the chat starts."""

    checkpoint: str
    decoding: dict[str, Any]
    system: str | None = None
    batch_size: Count = 1  # Every command that generates text has it. A chat has one request.


class Conversation:
    """The messages so far, and the settings for the next reply."""

    def __init__(self, lm: LanguageModel, decoding: dict[str, Any], system: str | None) -> None:
        lm.warn_of_unread_variables(lm.options(**decoding))
        self._lm = lm
        self._decoding = decoding
        self._system = system
        self._turns: list[Message] = []
        # One engine serves every turn, so that earlier turns come from its prefix cache.
        self._engine = lm.engine(1)

    def take(self, line: str) -> None:
        """Run a command, or answer a message. If either is refused, nothing has changed."""
        if not line.startswith("/") or line.startswith("//"):
            self._answer([*self._turns, {"role": "user", "content": line.removeprefix("/")}])
            return
        command, _, rest = line.strip().partition(" ")
        match command:
            case "/set":
                decoding = _with_settings(self._decoding, rest)
                self._lm.options(**decoding)
                self._decoding = decoding
            case "/options":
                self._show_options()
            case "/system":
                self._system = rest.strip() or None
            case "/retry" | "/undo" if not self._turns:
                raise MercuryError(f"{command} needs an earlier message")
            case "/retry":
                self._answer(self._turns[:-1])
            case "/undo":
                del self._turns[-2:]
            case "/clear":
                self._turns.clear()
            case "/help":
                print(*(f"{name:10}{text}" for name, text in _COMMANDS.items()), _KEYS, sep="\n")
            case _:
                raise unknown("command", command, _COMMANDS)

    def _answer(self, turns: list[Message]) -> None:
        lm, engine = self._lm, self._engine
        system = [{"role": "system", "content": self._system}] if self._system else []
        try:
            request = lm.request([*system, *turns], lm.options(**self._decoding))
        except PromptTooLongError as error:
            raise MercuryError(f"{error}; /undo and /clear make room") from error
        if not lm.limits_replies(self._decoding):
            request = engine.longest_possible(request, lm.model.config.context_length)
        sequence = engine.submit(request)
        try:
            show_reply(updates_of(sequence, engine))
        except KeyboardInterrupt:
            engine.reset()  # The pass may have been left halfway.
            print(sequence.text() if sys.stdout.isatty() else "")
            self._turns = [*turns, {"role": "assistant", "content": sequence.text()}]
            raise
        show_logprobs(generation_of(sequence))
        if sequence.finish_reason == "length":
            logger.info("the reply was cut off by max_tokens or by the end of the context")
        self._turns = [*turns, {"role": "assistant", "content": sequence.text()}]

    def _show_options(self) -> None:
        options = self._lm.options(**self._decoding).to_dict()
        if not self._lm.limits_replies(self._decoding):
            options["max_tokens"] = None
        print(*(f"{name}={format_value(value)}" for name, value in options.items()), sep="\n")


def _with_settings(decoding: dict[str, Any], text: str) -> dict[str, Any]:
    """Return `decoding` with the `name=value` words of `text`, read as on the command line."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        # A line break cannot be typed within a line.
        typed = [x.replace("\\n", "\n") if x.startswith("stop=") else x for x in lexer]
        texts, words = take_text_options(typed, TEXT_OPTIONS)
        overrides = OverridesParser.create().parse_overrides(words)
    except (ValueError, HydraException):
        texts, overrides = {}, []
    if not (texts or overrides) or any(x.is_sweep_override() for x in overrides):
        raise MercuryError("/set takes words of the form name=value, each with one value")
    settings = {override.key_or_group: override.value() for override in overrides} | texts
    if names := settings.keys() - decoding_options().keys():
        raise unknown("decoding option", min(names), decoding_options())
    return with_grouped_options(decoding | settings)["decoding"]


def run_job(job: Job) -> None:
    config = build(ChatConfig, with_grouped_options(job.values))
    lm = config.load(config.checkpoint)
    lm.encode("Hello", plain=True)  # A model with no tokenizer is refused before the user types.
    if not lm.config.chat:
        logger.warning("warning: this model was not trained on chats, and may not reply as in one")
    conversation = Conversation(lm, config.decoding, config.system)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):  # Windows has none.
            importlib.import_module("readline")  # This gives `input` a history and editing keys.
        logger.info("type /help for the commands, and /quit to leave")
    while True:
        try:
            line = _read_entry(is_interactive)
            if line.strip() == "/quit":
                return
            if line.strip():
                conversation.take(line)
        except EOFError:
            return
        except (MercuryError, KeyboardInterrupt) as error:
            if not is_interactive:  # A script's later lines would rest on the one that failed.
                raise
            logger.error("%s", f"error: {error}" if str(error) else "stopped; /quit leaves")


def _read_entry(is_interactive: bool) -> str:
    """Return the next line, or all the lines between two that hold only `_FENCE`."""
    prompts = ("> ", ". ") if is_interactive else ("", "")
    first = _read_line(prompts[0])
    if first.strip() != _FENCE:
        return first
    lines = []
    try:
        while (line := _read_line(prompts[1])).strip() != _FENCE:
            lines.append(line)
    except EOFError as error:
        raise MercuryError(f"the input ended before a closing {_FENCE}") from error
    text = "\n".join(lines)
    return f"/{text}" if text.startswith("/") else text  # It is a message, however it starts.


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").removesuffix("\r")
    except UnicodeError as error:
        raise MercuryError(f"the input is not {sys.stdin.encoding} text") from error
