"""Self-distillation's data: `init_from`'s own replies to the prompts of the training data.

Each keeps the order in which its tokens were settled. Noise undoes that order, so a noisy block is
a state that the teacher went through, and its target is where the teacher ended many passes later.
"""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mercury.api import LanguageModel, load
from mercury.api.packing import packer_for
from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.diffusion.layout import Document
from mercury.engine.options import Options
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.schema import given
from mercury.training.config import RunConfig

_OPENING = 16  # tokens of a plain text that serve as its prompt
_BATCH_SIZE = 64
_REPORT_EVERY = 1000


def trajectories(config: RunConfig, source: Source) -> Corpus:
    """Kept in the run's folder, so that a resumed run needs no teacher."""
    identity = (
        config.init_from,
        config.teacher,
        source.identity,
        config.seed,
        config.data.max_length,
    )
    return Corpus(Path(config.run_dir, "teacher"), identity, lambda: _rows(config, source))


def _rows(config: RunConfig, source: Source) -> Iterator[list[Document]]:
    assert config.init_from is not None
    named = {"mask_token_id": config.mask_token_id, "tokenizer": config.data.tokenizer}
    lm = load(config.init_from, config.device, **named)  # type: ignore[arg-type]
    requests, engine = _requests(lm, config, source), lm.engine(_BATCH_SIZE)
    written = 0
    while True:
        unread = False
        for request in itertools.islice(requests, _BATCH_SIZE - len(engine.scheduler)):
            if request is None:
                yield []  # which a corpus counts as too long
            else:
                engine.submit(request)
            unread = True
        if not (engine.busy or unread):
            return
        for reply in engine.step():
            if reply.finish_reason:
                yield [_trajectory(reply)]
                if (written := written + 1) % _REPORT_EVERY == 0:
                    print(f"the teacher has written {written:,} replies", file=sys.stderr)


def _requests(lm: LanguageModel, config: RunConfig, source: Source) -> Iterator[Request | None]:
    options = _options(lm, config)
    longest = min(config.data.max_length, lm.config.model.context_length)
    packer = packer_for(lm.config, lm.tokenizer, longest)
    print(f"the teacher is writing replies with sampler={options.sampler}", file=sys.stderr)
    for number, example in enumerate(source.examples("train")):
        prompt = _prompt(packer.documents(example)[-1])
        if (room := longest - len(prompt)) > 0:
            own = {"max_tokens": min(options.max_tokens, room), "seed": config.seed << 32 | number}
            yield lm.request(prompt, dataclasses.replace(options, **own))  # type: ignore[arg-type]
        else:
            yield None


def _options(lm: LanguageModel, config: RunConfig) -> Options:
    chosen = given(dataclasses.asdict(config.teacher))
    try:
        options = lm.options(**chosen)
    except MercuryError as error:
        raise MercuryError(f"teacher: {error}") from error
    steps = config.teacher.refinement_steps or options.block_size or options.max_tokens
    return dataclasses.replace(options, refinement_steps=steps)


def _prompt(document: Document) -> list[int]:
    """All before the last answer, or the opening of a text."""
    start = np.flatnonzero(document.target[1:] & ~document.target[:-1])[-1] + 1
    opening = min(_OPENING, len(document.tokens) // 2)
    return document.tokens[: start if start > 1 else opening].tolist()


def _trajectory(reply: Sequence) -> Document:
    ends = reply.finish_reason == "stop"
    length = reply.num_committed + ends
    target, canvas = np.arange(length) >= reply.num_prompt_tokens, len(reply.tokens)
    return Document(reply.tokens[:length], target, ends, canvas, reply.unmasked_in_pass[:length])
