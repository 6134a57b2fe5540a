"""`task=perplexity`: the texts and the options. `evaluation/perplexity.py` does the measuring."""

import dataclasses
from typing import Annotated

from mercury.data.examples import Columns, Example, example_of
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import Task, read_source
from mercury.registry import register_class
from mercury.schema import Count, Range

_WIKITEXT = "hf:Salesforce/wikitext:wikitext-2-raw-v1:test"


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Perplexity(Task):
    """Texts or chats whose likelihood is measured. The model generates nothing."""

    name = "perplexity"

    path: str | None = None
    text_column: str | None = None
    separator: str | None = None
    window: Annotated[int, Range(2)] = 1024  # The most tokens that the model reads at once.
    draws: Count = 1  # How many draws of noise are averaged for each window.
    join: bool = False  # If true, the documents are one text, and each window has a row.

    def items(self) -> dict[int, Example]:
        columns = Columns(text=self.text_column)
        all_examples = read_source(
            self.path or _WIKITEXT,
            lambda row: example_of(row, columns),
            columns.known(),
            separator=self.separator,
        )
        examples = [example for example in all_examples if not _is_blank(example)]
        if not self.join:
            return dict(enumerate(examples))
        if not all(isinstance(example, str) for example in examples):
            raise MercuryError("task.join needs plain texts")
        return {0: "\n".join(str(example).strip() for example in examples)}


def _is_blank(example: Example) -> bool:
    return isinstance(example, str) and not example.strip()
