"""The one generation loop: `submit`, `cancel`, `step`.

A step is one forward pass over whatever requests are running, each at its own block and its own
step with its own options. They share the pass and nothing else.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mercury.cache.tables import CacheConfig, KVCache, Span
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import MIN_TIME, Step
from mercury.kernels.sampling import Settings
from mercury.model.placement import on_device
from mercury.model.transformer import Transformer
from mercury.sampling.kinds import new_reply
from mercury.sampling.passes import graphs_of, run_pass
from mercury.sampling.reply import Outcome, Reply, Request, Slots
from mercury.sampling.rules import Draft, Prediction, Refined, Rule
from mercury.sampling.scheduler import Scheduler
from mercury.schema import ByteSize

# Sees the slots of some replies, and what a pass makes of them, before the replies take it in.
Watch = Callable[[list[Slots], Prediction, Refined], None]


class Engine:
    def __init__(
        self, model: Transformer, diffusion: DiffusionConfig, cache: CacheConfig, batch_size: int
    ) -> None:
        self.model, self.diffusion = model, diffusion
        self._process = diffusion.process(model.config.vocab_size)
        self._cache_config, self._batch_size = cache, batch_size
        self._graphs = graphs_of(model)
        self.watch: Watch | None = None
        self.reset()

    def reset(self) -> None:
        """Forget every request, as after a pass that raised. The cache's budget stays."""
        head = self.model.head
        self.cache = KVCache(self.model.config, self._cache_config, head.device, head.dtype)
        self.scheduler = Scheduler(self.cache, self._batch_size)
        if self.cache.budget < math.inf:
            budget = ByteSize(self.cache.budget)
            self._cache_config = dataclasses.replace(self._cache_config, kv_budget=budget)

    @property
    def busy(self) -> bool:
        return len(self.scheduler) > 0

    def reply_to(self, request: Request) -> Reply:
        """It refuses what `submit` would, and changes nothing."""
        reply = new_reply(request, self.model.config, self.diffusion, self.cache.packs)
        self.scheduler.check(reply)
        return reply

    def submit(self, request: Request) -> Reply:
        self.scheduler.add(reply := self.reply_to(request))
        return reply

    def cancel(self, reply: Reply) -> None:
        if reply.finish_reason is None:
            reply.finish_reason = "cancelled"
            self.scheduler.remove(reply)

    @torch.inference_mode()
    def step(self, strict: bool = True) -> list[Reply]:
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
        for group, part in zip(groups, hidden.split(sizes), strict=True):
            self._refine(group, part)
        for reply in spans:
            if reply.finish_reason:
                self.scheduler.remove(reply)
        for error in (reply.error for reply in spans if strict and reply.error):
            raise error
        return list(spans)

    def _forward(self, spans: dict[Reply, Span], wanted: list[Slots]) -> Tensor:
        """The hidden states that predict what is `wanted`, and no others."""
        tokens, shift, offset = [], {}, 0
        for reply, span in spans.items():
            tokens.append(reply.tokens[span.start : span.stop])
            shift[reply], offset = offset - span.start, offset + span.stop - span.start
        select = [slots.positions + shift[slots.reply] - slots.lag for slots in wanted]
        sigma = None
        if self.model.config.time_conditioning:
            levels = self._noise_levels(list(spans))
            sigma = np.repeat(levels, list(map(len, tokens)))
        row, chosen = np.concatenate(tokens), np.concatenate(select)
        return run_pass(
            self.model, self._graphs, self.cache, list(spans.values()), row, chosen, sigma
        )

    def _refine(self, group: list[Slots], hidden: Tensor) -> None:
        """Apply the rule that `group` shares."""
        replies, rule = [slots.reply for slots in group], group[0].rule
        counts = [len(slots.positions) for slots in group]

        def per_slot(values: Sequence[float] | np.ndarray, dtype: type) -> Tensor:
            return self._tensor(np.array(values, dtype).repeat(counts))

        settings = Settings(
            per_slot([slots.temperature for slots in group], np.float32),
            per_slot([reply.options.top_p for reply in replies], np.float32),
            self._tensor(np.concatenate([slots.seeds for slots in group])),
            self.diffusion.mask_token_id,
            min(slots.reply.options.top_p if slots.temperature else 1 for slots in group),
        )
        step = None
        if rule.timed:
            step = Step(*(per_slot(part.numpy(), np.float64) for part in self._steps(replies)))
        draft = Draft(
            self._tensor(np.concatenate([slots.reply.tokens[slots.positions] for slots in group])),
            per_slot(range(len(group)), np.int64),
            per_slot([slots.passes_left for slots in group], np.int64),
            per_slot([slots.threshold for slots in group], np.float32),
            step,
            self._process,
        )
        refined = rule.refine(draft, prediction := Prediction(hidden, self.model.head, settings))
        if self.watch is not None:
            self.watch(group, prediction, refined)
        parts = [part.cpu().numpy() for part in refined]
        for slots, count, end in zip(group, counts, itertools.accumulate(counts), strict=True):
            rows = slice(end - count, end)
            own = Outcome(slots.positions, *(part[rows] for part in parts))
            slots.reply.take(own, partial(prediction.rows, rows))

    def _steps(self, replies: list[Reply]) -> Step:
        progress = [(reply.block_passes, reply.options.refinement_steps) for reply in replies]
        taken, steps = torch.tensor(progress, dtype=torch.float64).T
        dt = (1 - MIN_TIME) / steps
        return self.diffusion.schedule.step(1 - taken * dt, dt)

    def _noise_levels(self, replies: list[Reply]) -> np.ndarray:
        """Rules that keep no time are at the noise level that would mask as much as they have."""
        low, high = self.diffusion.schedule.span()
        visible = np.array([1 - reply.open_share() for reply in replies])
        implied = -np.log(visible.clip(np.exp(-high), np.exp(-low)))
        timed = [reply.rule.timed for reply in replies]
        return np.where(timed, self._steps(replies).sigma.numpy(), implied)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return on_device(array, self.cache.full.device)
