"""Which column of a user's file holds each part of an example."""

import dataclasses
import functools

from mercury.data.rows import Fields, field, key_of, missing
from mercury.errors import MercuryError
from mercury.schema import Checked

# The usual column names for each part of an example. The first that a record has is used.
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "response": ("response", "completion", "answer", "output", "answers"),
    "text": ("text", "sentence"),
    "input_ids": ("input_ids",),
}


@dataclasses.dataclass(frozen=True)
class Columns(Checked):
    """The columns that hold the parts of an example, for a file that lacks the usual names.

    Naming a column chooses its shape of example, and rules out the others.

    Its repr is part of `Source.identity`, so the names of the class and its fields must stay.
    """

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = [name for name in (self.text, self.prompt or self.response, self.messages) if name]
        if len(shapes) > 1:
            raise MercuryError(
                "name the columns of one shape: text, messages, or prompt and response"
            )

    @functools.cached_property
    def _named(self) -> dict[str, str]:
        """The column of each part that the user has named."""
        return {part: name for part, name in dataclasses.asdict(self).items() if name is not None}

    def known(self) -> set[str]:
        """Return every column name by which a table's header is known, in lower case."""
        usual = [name for names in USUAL_COLUMNS.values() for name in names]
        named = [name.lower() for name in self._named.values()]
        return {*usual, "input", *named}

    def is_named(self, part: str) -> bool:
        """Return whether the user has named the column of `part`."""
        return part in self._named

    def find(self, record: Fields, part: str) -> str | None:
        """Return the column of `record` that holds `part`, such as "prompt", or None."""
        if part in self._named:
            name = self._named[part]
            if key_of(record, name) is None:
                raise missing(record, name)
            return name
        # If one half of a prompt and a response is named, the other may still have a usual name.
        is_other_half = {part, *self._named} == {"prompt", "response"}
        if self._named and not is_other_half:
            return None
        for name in USUAL_COLUMNS[part]:
            if field(record, name) is not None:
                return name
        return None
