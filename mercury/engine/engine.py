"""The one generation loop.

A step is one forward pass over the running sequences. Each is at its own place in its reply, with
its own decoder and options, and they share nothing but the pass. A step has four stages:

1. Schedule. Each decoder plans what the model must read and which positions it must predict, and
   the scheduler reserves pages of the KV cache for as many sequences as fit. Before that, the
   sequences that decode speculatively are given their drafts.
2. Run the model on all their tokens, laid end to end, for the hidden states that predict.
3. Sample. A decoding rule draws a token for each predicted position, and says which are unmasked.
4. Update. Each decoder takes its results, and commits the tokens that are final.

The engine names no decoder, no rule and no model family.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding import new_decoder
from mercury.engine.decoding.base import Decoder, DecodingSetup, NonFiniteLogitsError, Query, Result
from mercury.engine.decoding.rules import Prediction, Refined, Rule
from mercury.engine.drafting.planner import DraftPlanner
from mercury.engine.drafting.state import DraftingState
from mercury.engine.estimates import estimates_of_pass, remember_estimates
from mercury.engine.guidance import guided_hidden
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import CacheConfig, KVCache
from mercury.engine.logprobs import log_probabilities, record_logprobs
from mercury.engine.model_runner import ModelRunner
from mercury.engine.penalties import logit_processors
from mercury.engine.request import Request
from mercury.engine.rule_inputs import noise_levels, rule_inputs
from mercury.engine.scheduler import CacheTooSmallError, Scheduled, Scheduler
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.schema import ByteSize

# It is shown the queries that share a rule, the rule's input and its output, before any update.
Observer = Callable[[list[Query], Prediction, Refined], None]


class PassReport(NamedTuple):
    """What one turn of `Engine.drain` did."""

    submitted: list[Sequence]  # for the requests that were read before the pass, in their order
    running: list[Sequence]  # those that took part in the pass

    @property
    def finished(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.finish_reason]


class Engine:
    """Answers requests with one model, at most `batch_size` at a time.

    Offline callers use `drain`. A server calls `submit`, `cancel` and `step` itself. With
    `prefill_tokens`, a prompt is read in chunks of that size.
    """

    def __init__(
        self,
        model: Transformer,
        diffusion: DiffusionConfig,
        cache: CacheConfig,
        batch_size: int,
        observer: Observer | None = None,
        drafting: DraftingState | None = None,
        prefill_tokens: int | None = None,
    ) -> None:
        self.model = model
        self.diffusion = diffusion
        self._cache_config = cache
        self._batch_size = batch_size
        self._prefill_tokens = prefill_tokens
        self._observer = observer
        self._windows = {spec.window for spec in model.config.layer_specs}
        self._drafting = drafting or DraftingState()
        draft_model = self._drafting.draft_model
        self._runner = ModelRunner(model, draft_model)
        draft_layers = () if draft_model is None else draft_model.config.layer_specs
        self._new_cache = functools.partial(
            KVCache, model.config, device=model.device, dtype=model.dtype, draft_layers=draft_layers
        )
        scratch_cache = functools.partial(self._new_cache, CacheConfig())
        self._planner = DraftPlanner(self._drafting, self._runner, scratch_cache)
        self.reset()

    def reset(self) -> None:
        """Forget every request, as is needed after a pass that raised."""
        self.cache = self._new_cache(self._cache_config)
        self.scheduler = Scheduler(self.cache, self._batch_size, self._prefill_tokens)
        if self.cache.budget < math.inf:
            # A default budget is a share of the free memory, which may be less at the next reset.
            budget = ByteSize(self.cache.budget)
            self._cache_config = dataclasses.replace(self._cache_config, kv_budget=budget)

    @property
    def busy(self) -> bool:
        """Whether any sequence is waiting or running."""
        return len(self.scheduler) > 0

    def check(self, request: Request) -> None:
        """Raise the error that `submit` would, and change nothing."""
        self._prepare(request)

    def longest_possible(self, request: Request, max_tokens: int) -> Request:
        """Return `request` with as high a limit as the context and the cache allow.

        That limit is at most `max_tokens`, and at least the one that the request has.
        """
        max_tokens = min(max_tokens, request.room(self.model.config.context_length))
        while max_tokens > request.options.max_tokens:
            options = dataclasses.replace(request.options, max_tokens=max_tokens)
            longer = dataclasses.replace(request, options=options)
            with contextlib.suppress(CacheTooSmallError):
                self.check(longer)
                return longer
            max_tokens = max_tokens * 3 // 4
        return request

    def submit(self, request: Request) -> Sequence:
        """Queue a request, and return the sequence that later steps will fill."""
        sequence, decoder = self._prepare(request)
        self.scheduler.add(sequence, decoder)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            sequence.finish_reason = "cancelled"
            self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self, strict: bool = True) -> list[Sequence]:
        """Run one forward pass, and return the sequences that took part.

        A sequence that fails leaves with its `error` set, and the others go on. If `strict`, the
        first such error is then raised.
        """
        self._planner.draft(self.cache, self.scheduler.upcoming())
        batch = self.scheduler.schedule()
        if not batch:
            return self._fail_stranded(strict)
        # Queries that need stored logits are kept apart, so that the others keep the fused step.
        queries_by_rule: dict[tuple[Rule, bool], list[Query]] = {}
        for scheduled in batch:
            for query in scheduled.plan.queries:
                key = query.rule, query.sequence.processes_logits and not scheduled.is_chunk
                queries_by_rule.setdefault(key, []).append(query)
        results: dict[Query, Result] = {}
        hidden_states = self._run_model(batch, list(queries_by_rule.values()))
        for (key, group), hidden in zip(queries_by_rule.items(), hidden_states, strict=True):
            results |= self._sample(group, hidden, processes_logits=key[1])
        for scheduled in batch:
            self._update(scheduled, results)

        sequences = [scheduled.sequence for scheduled in batch]
        self.cache.move_keys(sequence.block_table for sequence in sequences)
        errors = [sequence.error for sequence in sequences if sequence.error]
        if strict and errors:
            raise errors[0]
        return sequences

    def drain(self, requests: Iterable[Request] = ()) -> Iterator[PassReport]:
        """Answer what has been submitted and then `requests`, and yield after every pass.

        This is the loop of every offline caller. A request is read only when the batch has room
        for it, so `requests` may be a long iterator.
        """
        pending = iter(requests)
        while True:
            room = max(self._batch_size - len(self.scheduler), 0)
            submitted = [self.submit(request) for request in itertools.islice(pending, room)]
            if not self.busy:
                return
            yield PassReport(submitted, self.step())

    def _fail_stranded(self, strict: bool) -> list[Sequence]:
        """End a sequence that asks for more than the whole cache, since it would wait for ever."""
        sequence = self.scheduler.stranded()
        if sequence is None:
            return []
        sequence.finish_reason = "failed"
        sequence.error = CacheTooSmallError("one pass needs more cache than kv_budget; raise it")
        self.scheduler.remove(sequence)
        if strict:
            raise sequence.error
        return [sequence]

    def _prepare(self, request: Request) -> tuple[Sequence, Decoder]:
        if request.options.guidance != 1 and self.model.config.logit_soft_cap:
            raise MercuryError("guidance needs a model whose logits have no soft cap")
        decoder = new_decoder(request)
        setup = DecodingSetup(
            self.model.config, self.diffusion, self.cache.quantises, self._drafting
        )
        sequence = decoder.new_sequence(request, setup)
        self.scheduler.check(sequence, decoder)
        return sequence, decoder

    def _run_model(self, batch: list[Scheduled], groups: list[list[Query]]) -> list[Tensor]:
        """Return, for each group of queries, the hidden states [N, width] that predict it."""
        guided = [one.unconditional for one in batch if one.unconditional]
        queries = [query for group in groups for query in group]
        predicting = []
        for first, part in (0, batch), (len(batch), guided):
            index_of = {one.sequence: index for index, one in enumerate(part, first)}
            predicting += [
                (index_of[query.sequence], query.predicted_from)
                for query in queries
                if query.sequence in index_of
            ]
        for one in batch:
            if not one.is_chunk:  # A prompt counts as one pass, however it is cut.
                one.sequence.forward_passes += 1
        batch = batch + guided
        metadata = attention_metadata(self.cache, [one.span for one in batch], predicting)
        tokens = [one.plan.input.tokens[one.span.start : one.span.stop] for one in batch]
        for index, one in enumerate(batch):
            is_unconditional = index >= len(batch) - len(guided)  # It never goes through the head.
            predictions = 0 if is_unconditional else sum(len(x.positions) for x in one.plan.queries)
            pairs = {window: metadata.attention_pairs(index, window) for window in self._windows}
            one.sequence.count_work(len(tokens[index]), pairs, predictions)
        inputs = {"tokens": np.concatenate(tokens)}
        config = self.model.config
        if config.time_conditioning or self.diffusion.noise == "uniform":
            levels = noise_levels([one.plan for one in batch], self.diffusion.schedule)
            for scheduled, level in zip(batch, levels.tolist(), strict=True):
                scheduled.plan.queries[-1].sigma = level
            if config.time_conditioning:
                inputs["sigma"] = np.repeat(levels, [len(part) for part in tokens])
        if config.self_conditioning:
            inputs["estimate"] = estimates_of_pass(batch, config.width)
        has_draft_model = any(one.plan.input.has_draft_model for one in batch)
        hidden = self._runner.run(self.cache, metadata, inputs, has_draft_model)
        if guided:
            hidden = guided_hidden(hidden, queries)
        if len(groups) == 1:
            return [hidden]
        sizes = [sum(len(query.positions) for query in group) for group in groups]
        return list(hidden.split(sizes))

    def _sample(
        self, group: list[Query], hidden: Tensor, processes_logits: bool
    ) -> dict[Query, Result]:
        """Apply the rule that the queries of `group` share, to all of them at once."""
        draft, prediction = rule_inputs(group, hidden, self.model.head, self.diffusion)
        if processes_logits:
            prediction = prediction._replace(processors=logit_processors(group, hidden.device))
        refined = group[0].rule(draft, prediction)
        if self._observer is not None:
            self._observer(group, prediction, refined)
        tokens = refined.tokens.numpy(force=True)
        unmasked = refined.settled.numpy(force=True)
        confidence = refined.confidence.numpy(force=True)
        results, start = {}, 0
        for query in group:
            rows = slice(start, start + len(query.positions))
            results[query] = Result(
                query, tokens[rows], unmasked[rows], confidence[rows], prediction, rows
            )
            start = rows.stop
        return results

    def _update(self, scheduled: Scheduled, results: dict[Query, Result]) -> None:
        """Hand a decoder its results, and remove its sequence if that has finished or failed."""
        sequence = scheduled.sequence
        if self.model.config.self_conditioning and not scheduled.is_chunk:
            result = results[scheduled.plan.queries[-1]]
            remember_estimates(scheduled, result, self.model, self.diffusion)
        try:
            for query in scheduled.plan.queries:
                if not math.isfinite(sum(results[query].confidence.tolist())):
                    raise NonFiniteLogitsError
                if not scheduled.is_chunk:
                    self._hand_over(results[query], scheduled.decoder)
                if sequence.finish_reason:
                    break
        except MercuryError as error:
            sequence.finish_reason = "failed"
            sequence.error = error
        if sequence.finish_reason:
            self.scheduler.remove(sequence)

    def _hand_over(self, result: Result, decoder: Decoder) -> None:
        sequence = result.query.sequence
        if sequence.options.logprobs is None:
            decoder.update(sequence, result)
            return
        log_probs = log_probabilities(result, self.diffusion)
        decoder.update(sequence, result)
        record_logprobs(result.query, log_probs)
