"""Training examples, and the texts that they hold.

An example has one of three shapes:

- a text (`str`), of which every token is a target;
- a chat (`Chat`), whose assistant turns are the targets. A prompt with a response is a
  chat of two turns;
- token ids (`Ids`), which are used as they are.
"""

import dataclasses

from mercury.text.chat import Chat
from mercury.text.chat_reply import REASONING_FIELDS
from mercury.text.tools import uses_tools, with_tools_as_text


@dataclasses.dataclass(frozen=True)
class Ids:
    """An example that is already tokenised.

    `target` says which tokens the loss covers. If it is None, the example is treated as a text,
    and every token but the first is a target.

    A hash of its repr decides its split, so the names of the class and its fields must stay.
    """

    tokens: tuple[int, ...]
    target: tuple[bool, ...] | None


Example = str | Chat | Ids


def texts_of(example: Example) -> list[str]:
    """Return the text of an example, or the content of each of its messages. Ids have none."""
    if isinstance(example, Ids):
        return []
    if isinstance(example, str):
        return [example]
    return [message["content"] for message in example]


def tool_texts_of(example: Example) -> list[str]:
    """Return the turns of a chat that uses tools, as a template with no place for them has them."""
    if not isinstance(example, Chat) or not uses_tools(example, example.variables.get("tools")):
        return []
    turns = with_tools_as_text(example, example.variables.get("tools"), has_system_role=True)
    return [turn["content"] for turn in turns]


def reasoning_of(example: Example) -> list[str]:
    """Return the reasoning that a chat's messages hold apart from their content."""
    messages = example if isinstance(example, Chat) else []
    values = (message.get(name) for message in messages for name in REASONING_FIELDS)
    return [value for value in values if isinstance(value, str)]
