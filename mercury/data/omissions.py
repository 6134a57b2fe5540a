"""Keep account of whatever a file holds that is not used, so that the user can be told once."""

import collections
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from mercury.data.turns import is_learnt
from mercury.text import reasoning
from mercury.text.chat import Chat, ChatTemplate
from mercury.text.chat_reply import REASONING_FIELDS, has_reasoning

logger = logging.getLogger(__name__)

_MAX_NAMES = 24  # of columns, and of kinds of field, in a file whose rows all differ
_REASONING = "reasoning"


class Omissions:
    """What reading some data has left out. `to_dict` gives it as JSON, for a cache.

    Whether a message's field is used depends on the chat template, which may not exist yet. So the
    first chat that has each kind of field is kept, and `warn` tries the template on those.
    """

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        stored = stored or {}
        self._notes: list[str] = stored.get("notes", [])
        self._counts = collections.Counter[str](stored.get("counts", {}))
        self._columns: list[str] = stored.get("columns", [])
        self._first_chats: dict[str, dict[str, Any]] = stored.get("first_chats", {})

    def to_dict(self) -> dict[str, Any]:
        return {
            "notes": self._notes,
            "counts": self._counts,
            "columns": self._columns,
            "first_chats": self._first_chats,
        }

    def note(self, text: str) -> None:
        """Add a remark on how a file was read."""
        if len(self._notes) < _MAX_NAMES:
            self._notes.append(text)

    def count(self, what: str) -> None:
        """Count one more of `what`, such as "rows with an empty answer"."""
        self._counts[what] += 1

    def unused(self, columns: Iterable[str]) -> None:
        """Add columns that a row has filled and that nothing has read."""
        self._columns = list(dict.fromkeys([*self._columns, *columns]))[:_MAX_NAMES]

    def see(self, chat: Chat) -> None:
        """Keep `chat` if it is the first to have some kind of field."""
        for index, message in enumerate(chat):
            names = [name for name in message if name not in ("role", "weight")]
            if message["role"] in ("user", "assistant"):
                names.remove("content")
            if message["role"] == "assistant":
                names = [name for name in names if name not in REASONING_FIELDS]
                names += [_REASONING] if is_learnt(message) and has_reasoning(message) else []
            for name in names:
                if message.get(name) not in ("", [], {}):
                    self._keep(f"{message['role']}.{name}", chat, index, name)
        for name in chat.variables.keys() - {"tools"}:
            self._keep(name, chat, None, name)

    def warn(self, template: ChatTemplate | None = None) -> None:
        """Log a line for each kind of omission."""
        for note in self._notes[:3]:  # The files of a folder are usually alike.
            logger.info(note)
        lines = [f"left out {what}: {count:,}" for what, count in self._counts.items()]
        if self._columns:
            lines.append(f"these columns are not used: {', '.join(map(repr, self._columns))}")
        if template is not None:
            lines += self._template_omissions(template)
        for line in lines:
            logger.warning("warning: %s", line)

    def _keep(self, kind: str, chat: Chat, index: int | None, name: str) -> None:
        if kind not in self._first_chats and len(self._first_chats) < _MAX_NAMES:
            replies = (n for n in range(index or 0, len(chat)) if chat[n]["role"] == "assistant")
            messages = chat[: next(replies, len(chat)) + 1]
            self._first_chats[kind] = {
                "messages": messages,
                "variables": chat.variables,
                "index": index,
                "name": name,
            }

    def _template_omissions(self, template: ChatTemplate) -> Iterator[str]:
        for kept in self._first_chats.values():
            chat, index, name = (
                Chat(kept["messages"], kept["variables"]),
                kept["index"],
                kept["name"],
            )
            if index is None:
                if not template.mentions(name):
                    yield f"the chat template does not read {name!r}"
                continue
            role = chat[index]["role"]
            if name == _REASONING and role == "assistant":
                if reasoning.closes_reasoning(template.render(chat.before(index))):
                    yield "reasoning is not learnt where chat_template_kwargs turn thinking off"
                continue
            without = Chat(chat, chat.variables)
            without[index] = {"content": "", **{k: v for k, v in chat[index].items() if k != name}}
            if template.render_finished(chat) == template.render_finished(without):
                yield f"the chat template leaves out the {name!r} of turns from {role!r}"
            elif name == "content" and role not in ("system", "tool", "ipython"):
                yield f"turns from {role!r} are given and not learnt; a reply's role is 'assistant'"
