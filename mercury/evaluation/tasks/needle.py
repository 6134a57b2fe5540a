"""A number hidden in a long text, by length and depth, after RULER (Hsieh et al., 2024)."""

import bisect
import dataclasses
import itertools
import random
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from mercury.data.examples import read_examples, texts_of
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.words import grade_contains
from mercury.evaluation.tasks.base import Item, Prompt, QuestionTask, Reader
from mercury.registry import register_class
from mercury.schema import Count, Range, Seed

_NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
_ADJECTIVES = "quiet brave purple ancient gentle hollow rapid silver".split()
_NOUNS = "harbour lantern meadow engine violin compass orchard glacier".split()
_MOST_SENTENCES = 2**17


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Needle(QuestionTask):
    name = "needle"
    max_tokens = 48

    lengths: tuple[Count, ...] = (256, 512, 1024)  # in tokens, with room for the reply
    depths: tuple[Annotated[float, Range(0, 1)], ...] = (0, 0.25, 0.5, 0.75, 1)
    count: Count = 4  # for each length and depth
    seed: Seed = 0
    path: str | None = None  # text to hide it in

    def items(self) -> dict[int, Item]:
        if not (self.lengths and self.depths):
            raise MercuryError("task.lengths and task.depths must not be empty")
        rng, items = random.Random(self.seed), []
        for _, depth, length in itertools.product(range(self.count), self.depths, self.lengths):
            key, number = (
                f"{rng.choice(_ADJECTIVES)}-{rng.choice(_NOUNS)}",
                rng.randrange(10**6, 10**7),
            )
            groups = {"length": length, "depth": depth, "length,depth": f"{length},{depth:g}"}
            question = f"What is the special magic number for {key}?"
            items.append(Item(question, str(number), groups=groups, context=key))
        return dict(enumerate(items))

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        filler = super().describe(dict(enumerate(self._sentences())))["sha256"]
        return {**super().describe(items), "text_sha256": filler}

    def _sentences(self) -> list[str]:
        examples = read_examples(self.path) if self.path else [_NOISE]
        texts = itertools.chain.from_iterable(map(texts_of, examples))
        sentences = (one for text in texts for one in re.split(r"(?<=[.!?])\s+|\n+", text) if one)
        return list(itertools.islice(sentences, _MOST_SENTENCES))

    def prompter(self, items: Mapping[int, Item], reader: Reader) -> Callable[[Item], Prompt]:
        sentences = self._sentences()

        def filled(item: Item, count: int) -> Prompt:
            text = list(itertools.islice(itertools.cycle(sentences), count))
            needle = f"One of the special magic numbers for {item.context} is: {item.gold}."
            text.insert(round(item.groups["depth"] * count), needle)
            lead = "" if reader.chat else f" The special magic number for {item.context} is"
            return (
                f"A magic number is hidden in this text.\n{' '.join(text)}\n{item.question}{lead}"
            )

        def prompt(item: Item) -> Prompt:
            room = item.groups["length"] - self.max_tokens
            fits = bisect.bisect(range(room), room, key=lambda n: reader.tokens_in(filled(item, n)))
            if not fits:
                raise MercuryError(f"task.lengths: {item.groups['length']} tokens hold no needle")
            return filled(item, fits - 1)

        return prompt

    def stop(self, chat: bool) -> tuple[str, ...]:
        return ()

    def grade(self, item: Item, text: str) -> Grade:
        return grade_contains(item.gold, text)
