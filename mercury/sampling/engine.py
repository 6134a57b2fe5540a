"""The one generation loop: `submit`, `cancel`, `step`.

A step is one forward pass over whatever requests are running, each at its own block and its own
step with its own options. They share the pass and nothing else.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mercury.cache.attention import CachedAttention
from mercury.cache.tables import CacheConfig, KVCache, Span
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import MIN_TIME, Step
from mercury.kernels.sampling import Settings
from mercury.model.transformer import Transformer
from mercury.sampling.checked import CheckedReply
from mercury.sampling.reply import Reply, Request
from mercury.sampling.rules import RULES, Draft, Prediction
from mercury.sampling.scheduler import Scheduler


class Engine:
    def __init__(
        self, model: Transformer, diffusion: DiffusionConfig, cache: CacheConfig, batch_size: int
    ) -> None:
        self.model, self.diffusion = model, diffusion
        self.cache = KVCache(model.config, cache, model.head.device, model.head.dtype)
        self._process = diffusion.process(model.config.vocab_size)
        self.scheduler = Scheduler(self.cache, batch_size)

    @property
    def busy(self) -> bool:
        return len(self.scheduler) > 0

    def submit(self, request: Request) -> Reply:
        given = request, self.model.config, self.diffusion
        checks = RULES[request.options.sampler].checks
        reply = CheckedReply(*given, self.cache.packs) if checks else Reply(*given)
        self.scheduler.add(reply)
        return reply

    def cancel(self, reply: Reply) -> None:
        if reply.finish_reason is None:
            reply.finish_reason = "cancelled"
            self.scheduler.remove(reply)

    @torch.inference_mode()
    def step(self) -> list[Reply]:
        """Run one pass, and return the replies that took part."""
        spans = self.scheduler.next_batch()
        replies = sorted(spans, key=lambda reply: reply.options.sampler)
        if not replies:
            return []
        positions = {reply: reply.undecided() for reply in replies}
        hidden, done = self._forward(positions, [spans[reply] for reply in replies]), 0
        for _, members in itertools.groupby(replies, lambda reply: reply.options.sampler):
            group = {reply: positions[reply] for reply in members}
            slots = sum(map(len, group.values()))
            self._refine(group, hidden[done : done + slots])
            done += slots
        for reply in replies:
            reply.count(spans[reply], len(positions[reply]))
            if reply.finish_reason:
                self.scheduler.remove(reply)
        return replies

    def _forward(self, positions: dict[Reply, np.ndarray], spans: list[Span]) -> Tensor:
        """The hidden states that predict `positions`, and no others."""
        tokens, select, offset = [], [], 0
        for (reply, wanted), span in zip(positions.items(), spans, strict=True):
            tokens.append(reply.tokens[span.start : span.stop])
            select.append(wanted + (offset - span.start) - reply.lag(wanted))
            offset += span.stop - span.start
        sigma = None
        if self.model.config.time_conditioning:
            levels = self._noise_levels(list(positions))
            sigma = self._tensor(np.repeat(levels, list(map(len, tokens)))[None])
        attend = CachedAttention(self.cache, spans)
        row, chosen = (self._tensor(np.concatenate(parts)) for parts in (tokens, select))
        return self.model(row[None], attend.layout, sigma, chosen, attend)

    def _refine(self, group: dict[Reply, np.ndarray], hidden: Tensor) -> None:
        """Apply the rule that the replies of `group` share."""
        replies, rule = list(group), next(iter(group)).rule
        counts = list(map(len, group.values()))

        def per_slot(values: Sequence[float] | np.ndarray, dtype: type) -> Tensor:
            return self._tensor(np.array(values, dtype).repeat(counts))

        settings = Settings(
            per_slot([reply.options.temperature for reply in replies], np.float32),
            per_slot([reply.options.top_p for reply in replies], np.float32),
            self._tensor(np.concatenate([reply.seeds(at) for reply, at in group.items()])),
            self.diffusion.mask_token_id,
        )
        step = None
        if rule.timed:
            step = Step(*(per_slot(part.numpy(), np.float64) for part in self._steps(replies)))
        draft = Draft(
            self._tensor(np.concatenate([reply.tokens[at] for reply, at in group.items()])),
            per_slot(range(len(replies)), np.int64),
            per_slot([r.options.refinement_steps - r.block_passes for r in replies], np.int64),
            per_slot([reply.options.threshold for reply in replies], np.float32),
            step,
            self._process,
        )
        refined = rule.refine(draft, Prediction(hidden, self.model.head, settings))
        parts = [part.cpu().numpy() for part in refined]
        for (reply, at), end in zip(group.items(), itertools.accumulate(counts), strict=True):
            reply.advance(at, *(part[end - len(at) : end] for part in parts))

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
        return torch.from_numpy(array).to(self.model.head.device)
