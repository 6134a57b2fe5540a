"""The data of self-distillation and of a block drafter: the replies of `init_from` to prompts.

Each reply keeps the order in which its tokens were unmasked, and noise undoes that order. So a
noisy block is a state that the teacher went through, and its target is where the teacher ended up
many passes later.
"""

import dataclasses
import itertools
import logging
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mercury.api import LanguageModel, load
from mercury.api.packing import packer_for
from mercury.api.prompts import Encoder
from mercury.data.corpus import Corpus
from mercury.data.examples import Example, Ids
from mercury.data.source import Source, Split
from mercury.diffusion.layout import REPEAT_LAST, Document
from mercury.engine.options import PLAIN_SAMPLING, Options
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import errors_prefixed
from mercury.model.weights import share_of_rows
from mercury.schema import given
from mercury.text.tokenizer import Tokenizer
from mercury.training import cluster
from mercury.training.config import RunConfig

logger = logging.getLogger(__name__)

_TEXT_PROMPT_TOKENS = 16  # This much of a plain text serves as its prompt.
_BATCH_SIZE = 64
_REPORT_EVERY = 200
_PARTS = "parts"


def teacher_corpus(config: RunConfig, data: Source, split: Split = "train") -> Corpus:
    """Return the teacher's replies. They are kept in the run's folder, so a resume needs none.

    Each rank writes a part. The first to finish joins the parts, waiting for those that are being
    written and writing any that no rank has begun.
    """
    variables = config.decoding.get("chat_template_kwargs")
    identity: tuple[object, ...]
    identity = config.init_from, config.teacher, data.identity, config.seed, config.data.max_length
    if config.block_drafter.layers:
        identity += split, config.block_drafter.quantize, variables
    elif variables:
        identity += (variables,)
    folder = Path(config.run_dir, "teacher")
    num_parts = config.trainer.world_size

    def part(index: int) -> Corpus:
        def rows() -> Iterator[list[Document]]:
            return _write_rows(config, data, split, index, num_parts)

        if num_parts == 1:
            return Corpus(folder, identity, rows)
        return Corpus(folder / _PARTS, (identity, index, num_parts), rows)

    def joined() -> Iterator[list[Document]]:
        return itertools.chain.from_iterable(part(index).rows() for index in range(num_parts))

    if not Corpus.path_of(folder, identity).exists():
        part(cluster.global_rank(config))
    return Corpus(folder, identity, joined)


def remove_parts(config: RunConfig) -> None:
    """Remove the ranks' parts of the replies, once every rank has opened the whole."""
    shutil.rmtree(Path(config.run_dir, "teacher", _PARTS), ignore_errors=True)


def load_initial(config: RunConfig) -> LanguageModel:
    """Return `init_from`, ready to decode on this rank's device."""
    assert config.init_from is not None
    device = cluster.own_device(config)
    return load(
        config.init_from,
        device,
        "bfloat16" if device.type == "cuda" and config.trainer.is_mixed else "float32",
        quantize=config.block_drafter.quantize,
        mask_token_id=config.mask_token_id,
        attention=config.attention,
        tokenizer=config.data.tokenizer,
        **config.family_options,
    )


def _write_rows(
    config: RunConfig, data: Source, split: Split, part: int, num_parts: int
) -> Iterator[list[Document]]:
    """Yield a row for each example of one part of the data, in the examples' order."""
    share = share_of_rows(sum(1 for _ in data.examples(split)), part, num_parts)
    examples = itertools.islice(enumerate(data.examples(split)), share.start, share.stop)
    teacher = load_initial(config)
    options = _decoding_options(teacher, config)
    max_length = min(config.data.max_length, teacher.config.model.context_length)
    # The data's own reply is replaced, so it may have any length.
    packer = packer_for(teacher.config, teacher.tokenizer, sys.maxsize)
    if variables := config.decoding.get("chat_template_kwargs"):
        packer = dataclasses.replace(packer, template_variables=variables)
    num_too_long = 0
    unwritten_seeds: deque[int | None] = deque()

    def prompt_of(example: Example) -> list[int]:
        if not data.prompts_only:
            return _prompt_of(packer.documents(example)[-1])
        encoder = Encoder(teacher.config, teacher.tokenizer, packer.template_variables)
        return encoder.prompt(list(example.tokens) if isinstance(example, Ids) else example)

    def requests() -> Iterator[Request]:
        nonlocal num_too_long
        for number, example in examples:
            prompt = prompt_of(example)
            if len(prompt) >= max_length:
                num_too_long += 1
                continue
            max_tokens = min(options.max_tokens, max_length - len(prompt))
            seed = config.seed << 32 | number
            chosen = dataclasses.replace(options, max_tokens=max_tokens, seed=seed)
            unwritten_seeds.append(seed)
            yield teacher.request(prompt, chosen)

    if part == 0:
        logger.info("the teacher is writing replies with sampler=%s", options.sampler)
    steps = teacher.engine(_BATCH_SIZE).drain(requests())
    finished = (sequence for step in steps for sequence in step.finished)
    by_seed = {}  # These replies wait for an earlier one.
    for count, sequence in enumerate(finished, 1):
        document = document_of(sequence, teacher.tokenizer)
        order = sequence.unmasked_in_pass[: len(document.tokens)]
        by_seed[sequence.options.seed] = document._replace(order=order)
        while unwritten_seeds and unwritten_seeds[0] in by_seed:
            yield [by_seed.pop(unwritten_seeds.popleft())]
        if count % _REPORT_EVERY == 0 and part == 0:
            logger.info("the teacher has written %s replies", f"{count * num_parts:,}")
    for _ in range(num_too_long):
        yield []  # A corpus counts an empty row as one that was too long.


def _decoding_options(teacher: LanguageModel, config: RunConfig) -> Options:
    with errors_prefixed("teacher"):
        options = teacher.options(**PLAIN_SAMPLING | given(dataclasses.asdict(config.teacher)))
    # By default the teacher may take a pass for each token.
    steps = config.teacher.refinement_steps or options.block_size or options.max_tokens
    return dataclasses.replace(options, refinement_steps=steps)


def _prompt_of(document: Document) -> list[int]:
    """Return all that comes before a chat's last reply, or the first tokens of a plain text."""
    reply_starts = np.flatnonzero(document.target[1:] & ~document.target[:-1]) + 1
    length = reply_starts[-1]
    if length == 1:  # Every token but the first is a target, so this is a plain text.
        length = min(_TEXT_PROMPT_TOKENS, len(document.tokens) // 2)
    return document.tokens[:length].tolist()


def document_of(sequence: Sequence, tokenizer: Tokenizer | None) -> Document:
    """Return a finished sequence as training lays it out, with the reply as its targets."""
    end = sequence.num_committed
    # A reply may also stop at a stop string, or where its grammar is complete.
    has_stopped = sequence.finish_reason == "stop" and end < sequence.canvas_end
    has_end_token = has_stopped and not sequence.is_masked[end]
    has_end_token = has_end_token and sequence.tokens[end] in sequence.request.end_ids
    length = end + int(has_end_token)
    return Document(
        tokens=sequence.tokens[:length],
        target=np.arange(length) >= sequence.num_prompt_tokens,
        ends=has_end_token,
        canvas=len(sequence.tokens),
        filler=REPEAT_LAST if tokenizer is None else tokenizer.end_id,
    )
