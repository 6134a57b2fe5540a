"""The options of a multiple-choice question, as data sets store them and as a prompt shows them."""

import re
import string
from typing import Any

from mercury.data.rows import as_text, parse_json_cell
from mercury.errors import MercuryError


def parse_choices(value: Any) -> list[tuple[str, str]]:
    """Return the label and the text of each option in a list, in a dict by letter, or as in ARC."""
    value = parse_json_cell(value) or []
    if isinstance(value, dict) and all(isinstance(value.get(x), list) for x in ("label", "text")):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))
    if isinstance(value, list) and len(value) <= len(string.ascii_uppercase):
        value = dict(zip(string.ascii_uppercase, value, strict=False))
    if not isinstance(value, dict) or any(len(label) > 2 for label in value):
        raise MercuryError("these are not the options of a question")
    return [(x, as_text(text, "choices")) for x, text in value.items() if text not in (None, "")]


def choice_lines(choices: dict[str, str], prompt: str) -> str:
    """Return `choices` as lines such as "A) Paris", or "" if `prompt` lists them already."""
    listed = (rf"\b{re.escape(x)}[).:] *{re.escape(text)}" for x, text in choices.items())
    if all(re.search(pattern, prompt) for pattern in listed):
        return ""
    if all(text.lstrip("(").startswith((f"{x})", f"{x}.")) for x, text in choices.items()):
        lines = "\n".join(choices.values())  # They have their letters already.
        return "" if lines in prompt else lines
    return "\n".join(f"{letter}) {text}" for letter, text in choices.items())
