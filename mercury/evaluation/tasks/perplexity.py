"""Texts whose likelihood is measured."""

import dataclasses
from typing import Annotated

from mercury.data.examples import Columns, Example, example_of
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import Task, rows_of
from mercury.registry import register_class
from mercury.schema import Count, Range

_WIKITEXT = "hf:Salesforce/wikitext:wikitext-2-raw-v1:test"


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Perplexity(Task):
    name = "perplexity"

    path: str | None = None
    text_column: str | None = None
    separator: str | None = None
    window: Annotated[int, Range(2)] = 1024
    draws: Count = 1  # of noise for each window
    join: bool = False  # one text of all the documents, and a row for each window

    def items(self) -> dict[int, Example]:
        columns = Columns(text=self.text_column)
        rows = rows_of(
            self.path or _WIKITEXT,
            lambda row: example_of(row, columns),
            columns.known(),
            separator=self.separator,
        )
        examples = [one for one in rows if not isinstance(one, str) or one.strip()]
        if not self.join:
            return dict(enumerate(examples))
        if not all(isinstance(one, str) for one in examples):
            raise MercuryError("task.join needs plain texts")
        return {0: "\n".join(str(one).strip() for one in examples)}
