"""`task=perplexity`: the texts and the options. `evaluation/perplexity.py` does the measuring."""

import dataclasses
from typing import Annotated

from mercury.data.columns import Columns
from mercury.data.examples import Example
from mercury.data.files import file_format, find_files, lines_of
from mercury.data.hub import on_hub
from mercury.data.omissions import Omissions
from mercury.data.records import example_of
from mercury.errors import MercuryError
from mercury.evaluation import detokenising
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
    draws: Count | None = None  # for each window; None takes enough for `monte_carlo_error`
    monte_carlo_error: Annotated[float, Range(1e-4)] = 0.01  # in nats per token
    join: bool = False  # If true, the documents are one text, and each window has a row.
    # These two follow SEDD's protocol. With the first, every row gets an end token, even an empty
    # one, and the rows are read end to end. A row of a text file is then a line.
    end_each_row: bool = False
    detokenise: detokenising.Corpus | None = None

    def items(self) -> dict[int, Example]:
        examples = self._read()
        if not self.end_each_row:
            examples = [example for example in examples if not _is_blank(example)]
        texts = [example for example in examples if isinstance(example, str)]
        for option in ("join", "end_each_row", "detokenise"):
            if getattr(self, option) and len(texts) < len(examples):
                raise MercuryError(f"task.{option} needs plain texts")
        if self.detokenise:
            examples = [detokenising.detokenise(text, self.detokenise) for text in texts]
        if self.join and not self.end_each_row:
            return {0: "\n".join(str(example).strip() for example in examples)}
        return dict(enumerate(examples))

    def _read(self) -> list[Example]:
        source = self.path or _WIKITEXT
        files = [] if on_hub(source) else find_files(source)
        are_text = files and all(file_format(file, self.encoding) == "text" for file in files)
        if self.end_each_row and are_text and not self.separator:
            # On the hub, a row of WikiText keeps its spaces and its line end, unless it is blank.
            lines = (line for file in files for line in lines_of(file, self.encoding))
            return ["" if line.isspace() else line for line in lines]
        columns, omissions = Columns(text=self.text_column), Omissions()
        examples = list(
            read_source(
                source,
                lambda row: example_of(row, columns, omissions),
                columns.known(),
                separator=self.separator,
                encoding=self.encoding,
            )
        )
        if not self.end_each_row:
            omissions.warn()
        return examples


def _is_blank(example: Example) -> bool:
    return isinstance(example, str) and not example.strip()
