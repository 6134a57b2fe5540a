"""The one generation loop: `submit`, `cancel`, `step`.

A step is one forward pass over whatever requests are running, each at its own block and its own
step with its own options. They share the pass and nothing else.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.rules import Prediction, Refined, Rule
from mercury.engine.inputs import noise_levels, rule_inputs
from mercury.engine.kinds import new_reply
from mercury.engine.kv_cache.block_manager import CacheConfig, KVCache, Span
from mercury.engine.model_runner import graphs_of, run_pass
from mercury.engine.request import Request
from mercury.engine.scheduler import Scheduler
from mercury.engine.sequence import Outcome, Sequence, Slots
from mercury.model.transformer import Transformer
from mercury.schema import ByteSize

# Sees the slots of some replies, and what a pass makes of them, before the replies take it in.
Watch = Callable[[list[Slots], Prediction, Refined], None]


class Step(NamedTuple):
    """What one turn of `Engine.drain` did."""

    submitted: list[Sequence]  # for the requests that were read before the pass, in their order
    running: list[Sequence]  # those that took part in the pass

    @property
    def finished(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.finish_reason]


class Engine:
    def __init__(
        self, model: Transformer, diffusion: DiffusionConfig, cache: CacheConfig, batch_size: int
    ) -> None:
        self.model, self.diffusion = model, diffusion
        self._cache_config, self._batch_size = cache, batch_size
        self._graphs = graphs_of(model)
        self.watch: Watch | None = None
        self.reset()

    def reset(self) -> None:
        """Forget every request, as after a pass that raised. The cache's budget stays."""
        model = self.model
        self.cache = KVCache(model.config, self._cache_config, model.device, model.dtype)
        self.scheduler = Scheduler(self.cache, self._batch_size)
        if self.cache.budget < math.inf:
            budget = ByteSize(self.cache.budget)
            self._cache_config = dataclasses.replace(self._cache_config, kv_budget=budget)

    @property
    def busy(self) -> bool:
        return len(self.scheduler) > 0

    def reply_to(self, request: Request) -> Sequence:
        """It refuses what `submit` would, and changes nothing."""
        reply = new_reply(request, self.model.config, self.diffusion, self.cache.packs)
        self.scheduler.check(reply)
        return reply

    def submit(self, request: Request) -> Sequence:
        self.scheduler.add(reply := self.reply_to(request))
        return reply

    def cancel(self, reply: Sequence) -> None:
        if reply.finish_reason is None:
            reply.finish_reason = "cancelled"
            self.scheduler.remove(reply)

    @torch.inference_mode()
    def step(self, strict: bool = True) -> list[Sequence]:
        """Run one pass, and return the replies that took part.

        A reply that fails leaves with its `error`, which is raised if `strict`. The others go on.
        """
        spans = self.scheduler.next_batch()
        if not spans:
            return []
        by_rule: dict[Rule, list[Slots]] = {}
        for reply, span in spans.items():
            for slots in (own := reply.slots()):
                by_rule.setdefault(slots.rule, []).append(slots)
            reply.count(span, sum(len(slots.positions) for slots in own))
        # The clean stream's come first, since what it finds may void a reply's other slots.
        groups = sorted(by_rule.values(), key=lambda group: not group[0].rule.causal)
        hidden = self._forward(spans, list(itertools.chain(*groups)))
        sizes = [sum(len(slots.positions) for slots in group) for group in groups]
        parts = hidden.split(sizes) if len(groups) > 1 else [hidden]
        for group, part in zip(groups, parts, strict=True):
            self._refine(group, part)
        for reply in spans:
            if reply.finish_reason:
                self.scheduler.remove(reply)
        for error in (reply.error for reply in spans if strict and reply.error):
            raise error
        return list(spans)

    def drain(self, requests: Iterable[Request]) -> Iterator[Step]:
        """Answer `requests`, and yield after every pass. This is the loop of every offline caller.

        A request is read only when the batch has room for it, so `requests` may be a long stream.
        """
        pending = iter(requests)
        while True:
            room = max(self._batch_size - len(self.scheduler), 0)
            submitted = [self.submit(request) for request in itertools.islice(pending, room)]
            if not self.busy:
                return
            yield Step(submitted, self.step())

    def _forward(self, spans: dict[Sequence, Span], wanted: list[Slots]) -> Tensor:
        """The hidden states that predict what is `wanted`, and no others."""
        tokens, shift, offset = [], {}, 0
        for reply, span in spans.items():
            tokens.append(reply.tokens[span.start : span.stop])
            shift[reply], offset = offset - span.start, offset + span.stop - span.start
        select = [slots.positions + shift[slots.reply] - slots.lag for slots in wanted]
        sigma = None
        if self.model.config.time_conditioning:
            levels = noise_levels(list(spans), self.diffusion.schedule)
            sigma = np.repeat(levels, list(map(len, tokens)))
        row, chosen = np.concatenate(tokens), np.concatenate(select)
        return run_pass(
            self.model, self._graphs, self.cache, list(spans.values()), row, chosen, sigma
        )

    def _refine(self, group: list[Slots], hidden: Tensor) -> None:
        """Apply the rule that `group` shares."""
        draft, prediction = rule_inputs(group, hidden, self.model.head, self.diffusion)
        refined = group[0].rule.refine(draft, prediction)
        if self.watch is not None:
            self.watch(group, prediction, refined)
        parts = [part.numpy(force=True) for part in refined]
        ends = itertools.accumulate(len(slots.positions) for slots in group)
        for slots, end in zip(group, ends, strict=True):
            rows = slice(end - len(slots.positions), end)
            own = Outcome(slots.positions, *(part[rows] for part in parts))
            slots.reply.take(slots, own, partial(prediction.rows, rows))
