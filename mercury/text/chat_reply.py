"""What a model must write for an assistant's message: the text that training takes as the target.

It is what the chat template adds to the prompt when it renders the whole message, so reasoning and
tool calls are learnt in the template's own form. Some templates drop the reasoning from a finished
message, or open it in the prompt. The reply is then put together here.
"""

from mercury.errors import MercuryError
from mercury.text import reasoning
from mercury.text.chat import Chat, ChatTemplate, Message

# The names under which data sets and servers keep a message's reasoning apart from its content.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def reply_text(
    template: ChatTemplate, chat: Chat, prompt: str, turn_end: str, tags: tuple[str, str] | None
) -> str:
    """Return the last message of `chat` as it follows `prompt`, without the token `turn_end`.

    `prompt` is the rendering of the messages before it. Special tokens are escaped in both.
    `tags` are those around the model's reasoning, if it has its own.
    """
    tags = tags or reasoning.TAG_PAIRS[0]
    message = template.escape(chat[-1])
    finished = template.render_finished(chat)
    thoughts, parts = _thoughts_of(message, tags)
    rendered = _added_to(prompt, finished, turn_end)
    if rendered is not None and thoughts in rendered and parts.rest.strip() in rendered:
        return rendered

    rendered = _added_to(reasoning.before_final_opening_tag(prompt), finished, turn_end)
    if message.get("tool_calls"):
        if rendered is None:
            raise MercuryError("the chat template renders a reply's tool_calls unlike its prompt")
        calls = reasoning.split_reasoning(rendered).rest.lstrip()
        parts = parts._replace(rest=f"\n\n{calls}" if parts.reasoning else calls)
    if reasoning.closes_reasoning(prompt):
        return parts.rest.lstrip("\n")
    if not reasoning.opens_reasoning(prompt):
        return "".join(parts)
    if not parts.reasoning:
        return f"{tags[1]}\n\n{parts.rest}"
    return reasoning.without_opening_tag("".join(parts))


def has_reasoning(message: Message) -> bool:
    """Return whether an assistant's `message` has reasoning, in its content or in a field."""
    return bool(_thoughts_of(message, reasoning.TAG_PAIRS[0])[0])


def _thoughts_of(message: Message, tags: tuple[str, str]) -> tuple[str, reasoning.Parts]:
    """Return a message's bare reasoning, and its text with that reasoning in tags at the start."""
    parts = reasoning.split_reasoning(message["content"])
    for name in REASONING_FIELDS:
        if isinstance(message.get(name), str) and (thoughts := message[name].strip()):
            tagged = f"{tags[0]}\n{thoughts}\n{tags[1]}"
            return thoughts, reasoning.Parts(tagged, "\n\n" + parts.rest.lstrip("\n"))
    return parts.thoughts, parts


def _added_to(prompt: str, finished: str, turn_end: str) -> str | None:
    """Return what `finished` has between `prompt` and the end of the turn, or None."""
    if not finished.startswith(prompt):
        return None
    added, found, _ = finished[len(prompt) :].partition(turn_end)
    return added if found else None
