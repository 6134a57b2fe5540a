"""`task=needle`: find a number that is hidden in a long text, after RULER (Hsieh et al., 2024).

The needle is one sentence that gives the number for a key. It is put at some depth into filler
text, and the score is reported for each length of prompt and each depth.
"""

import bisect
import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from mercury.data.examples import texts_of
from mercury.data.records import read_examples
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.words import grade_contains
from mercury.evaluation.tasks.base import Item, ModelInfo, Prompt, QuestionTask, content_hash
from mercury.registry import register_class
from mercury.schema import Count, Range, Seed

_DEFAULT_FILLER = (
    "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
)
_ADJECTIVES = "quiet brave purple ancient gentle hollow rapid silver".split()
_NOUNS = "harbour lantern meadow engine violin compass orchard glacier".split()
_SEVEN_DIGIT_NUMBERS = range(10**6, 10**7)
_MAX_FILLER_SENTENCES = 2**17
# White space after a full stop, an exclamation mark or a question mark, or else a line break.
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n+")


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Needle(QuestionTask):
    """An item's `context` is its key, such as "quiet-harbour", and `gold` is the key's number."""

    name = "needle"
    max_tokens = 48

    lengths: tuple[Count, ...] = (256, 512, 1024)  # In tokens, including room for the reply.
    depths: tuple[Annotated[float, Range(0, 1)], ...] = (0, 0.25, 0.5, 0.75, 1)
    count: Count = 4  # How many items there are for each length and depth.
    seed: Seed = 0
    path: str | None = None  # A file of filler text.

    def items(self) -> dict[int, Item]:
        if not self.lengths or not self.depths:
            raise MercuryError("task.lengths and task.depths must not be empty")
        rng = random.Random(self.seed)
        items = []
        # The repeats are the outer loop, so that a `limit` still covers the whole grid.
        for _, depth, length in itertools.product(range(self.count), self.depths, self.lengths):
            key = f"{rng.choice(_ADJECTIVES)}-{rng.choice(_NOUNS)}"
            number = rng.choice(_SEVEN_DIGIT_NUMBERS)
            groups = {"length": length, "depth": depth, "length,depth": f"{length},{depth:g}"}
            question = f"What is the special magic number for {key}?"
            items.append(Item(question, gold=str(number), groups=groups, context=key))
        return dict(enumerate(items))

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        filler_hash = content_hash(dict(enumerate(self._filler_sentences())))
        return {**super().describe(items), "text_sha256": filler_hash}

    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        context_length = model.context_length or math.inf
        if min(self.lengths) - self.max_tokens > context_length:
            raise MercuryError(
                f"no prompt of the task fits: task.lengths starts at {min(self.lengths)}, and the"
                f" model has a context of {context_length}"
            )
        filler = self._filler_sentences()

        def longest_prompt(item: Item) -> Prompt:
            """Return the prompt with the most filler that leaves room for the reply."""
            length = item.groups["length"]
            # A prompt that cannot fit anyway is not worth making any longer.
            budget = int(min(length - self.max_tokens, 2 * context_length))

            def prompt_tokens(num_sentences: int) -> int:
                return model.count_tokens(_prompt(item, filler, num_sentences, model.chat))

            # A sentence has at least one token, so fewer than `budget` of them can fit.
            first_too_long = bisect.bisect(range(budget), budget, key=prompt_tokens)
            if first_too_long == 0:
                raise MercuryError(f"task.lengths: {length} tokens hold no needle")
            return _prompt(item, filler, first_too_long - 1, model.chat)

        return longest_prompt

    def stop(self, chat: bool) -> tuple[str, ...]:
        return ()

    def grade(self, item: Item, text: str) -> Grade:
        return grade_contains(item.gold, text)

    def _filler_sentences(self) -> list[str]:
        examples = (
            read_examples(self.path, encoding=self.encoding) if self.path else [_DEFAULT_FILLER]
        )
        texts = (text for example in examples for text in texts_of(example))
        sentences = (part for text in texts for part in _SENTENCE_BREAK.split(text) if part)
        return list(itertools.islice(sentences, _MAX_FILLER_SENTENCES))


def _prompt(item: Item, filler: Sequence[str], num_sentences: int, chat: bool) -> str:
    """Return the item's prompt with that many sentences of `filler`, which repeats if need be."""
    key = item.context
    sentences = list(itertools.islice(itertools.cycle(filler), num_sentences))
    needle = f"One of the special magic numbers for {key} is: {item.gold}."
    sentences.insert(round(item.groups["depth"] * num_sentences), needle)
    prompt = f"A magic number is hidden in this text.\n{' '.join(sentences)}\n{item.question}"
    # A model that only continues text is given the start of the answer.
    return prompt if chat else f"{prompt} The special magic number for {key} is"
