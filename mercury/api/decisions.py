"""Answer several multiple-choice questions about one state, with a probability for each option.

The prompt gives each option a label of one token, and the reply is a form with a gap for each
question:

    1: ░
    2: ░

A diffusion model fills all the gaps in one pass. A causal model fills them in turn, and sees its
earlier answers. An option's probability is that of its label, among the labels of that question.
"""

import dataclasses
import functools
import itertools
import string
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mercury.api.language_model import LanguageModel
from mercury.api.outputs import Generation
from mercury.api.prompts import Encoder
from mercury.api.scoring import require_room
from mercury.diffusion.config import DiffusionConfig
from mercury.engine.options import Options
from mercury.engine.request import GAP, Request
from mercury.errors import MercuryError
from mercury.text.tokenizer import Tokenizer

_INSTRUCTION = (
    "Answer each question about the text above. Write one line for each, with the question's"
    " number, a colon and the label of one option."
)
_YES_OR_NO = ("yes", "no")
_LETTERS = string.ascii_uppercase
_LABELS = (*_LETTERS, *map("".join, itertools.product(_LETTERS, repeat=2)), *_LETTERS.lower())


class Question(NamedTuple):
    """One question, with the text of each option."""

    text: str
    options: Sequence[str]
    is_yes_or_no: bool = False  # Its two options are then yes and no, in that order.


def decision_request(lm: LanguageModel, state: str, questions: Sequence[Question]) -> Request:
    """Return the request whose `Generation` `probabilities_of` reads."""
    tokenizer = Encoder(lm.config, lm.tokenizer).require_tokenizer()
    # A label takes the space before it if the vocabulary has such tokens, as in usual text.
    space = " " if len(tokenizer.encode_continuation(f" {_LABELS[0]}")) == 1 else ""
    letters = _single_tokens(tokenizer, _LABELS, space)
    words = _single_tokens(tokenizer, _YES_OR_NO, space)
    paragraphs, labels = [state, _INSTRUCTION], []
    for number, question in enumerate(questions, 1):
        count = len(question.options)
        available = words if question.is_yes_or_no and len(words) == count else letters
        if count > len(available):
            raise MercuryError(
                f"questions may have at most {len(available)} options, since this tokenizer has"
                f" no more labels of one token, and one has {count}"
            )
        labels.append(list(available.values())[:count])
        lines = (f"{x}) {text}" for x, text in zip(available, question.options, strict=False))
        paragraphs.append("\n".join([f"Question {number}: {question.text}", *lines]))

    text, base = "\n\n".join(paragraphs), _base_options(lm)
    request = lm.request(text if lm.config.chat else f"{text}\n\nAnswers:\n", base)
    layout = request.layout
    template: list[int] = []
    if layout is not None and layout.reasoning_tags and layout.starts_in_reasoning:
        template += tokenizer.encode_continuation(f"{layout.reasoning_tags[1]}\n\n", True)
    choices = {}
    for number, tokens in enumerate(labels, 1):
        line = f"{number}:" if space else f"{number}: "
        template += tokenizer.encode_continuation(line if number == 1 else f"\n{line}")
        choices[len(template)] = tokens
        template.append(GAP)
    require_room(lm.config, request.prompt, template)

    block_size = 1
    if base.sampler != "autoregressive":
        block_size = _covering_block(lm.config.diffusion, len(request.prompt), len(template))
    options = dataclasses.replace(base, max_tokens=len(template), block_size=block_size)
    return Request(request.prompt, options, template=template, choices=choices)


def probabilities_of(generation: Generation) -> list[list[float]]:
    """Return, for each question, the probabilities of its options."""
    log_probs = ([x.logprob for x in entry.top_logprobs] for entry in generation.logprobs or ())
    return [torch.tensor(x, dtype=torch.float64).softmax(0).tolist() for x in log_probs]


def _base_options(lm: LanguageModel) -> Options:
    """Return options for one greedy pass, with none of the defaults that would shape a text."""
    diffusion, sampler = lm.config.diffusion, "autoregressive"
    if diffusion.denoises:
        sampler = "confidence" if diffusion.noise == "absorbing" else "analytic"
    defaults = lm.options(sampler=sampler)
    return Options(
        sampler,
        refinement_steps=1,
        temperature=0,
        logprobs=0,
        cache=defaults.cache,
        causal_first_token=defaults.causal_first_token,
        chat_template_kwargs={**(defaults.chat_template_kwargs or {}), "enable_thinking": False},
    )


@functools.lru_cache(8)
def _single_tokens(tokenizer: Tokenizer, labels: tuple[str, ...], space: str) -> dict[str, int]:
    """Return the labels that are one token after `space`, with their distinct ids."""
    encoded = ((label, tokenizer.encode_continuation(space + label)) for label in labels)
    by_id = {ids[0]: label for label, ids in encoded if len(ids) == 1}
    return {label: token for token, label in by_id.items()}


def _covering_block(diffusion: DiffusionConfig, prompt_length: int, length: int) -> int:
    """Return the least multiple of the trained block size at which one block holds the reply."""
    step = diffusion.block_size or length
    return next(
        size
        for size in itertools.count(step, step)
        if diffusion.first_block_start(prompt_length, size) + size >= prompt_length + length
    )
