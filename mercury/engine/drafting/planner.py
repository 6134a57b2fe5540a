"""Before each pass, decide what the sequences that decode speculatively will have verified.

The aim is the most tokens per second, by the machine's `CostCurve`. There are two decisions:

1. Whether to draft with a network: the draft model, or the model's own noisy stream. That costs
   time whether or not its tokens are then used, so it is judged by the average trees that were
   drafted with and without it at this load. A little time goes to trying the other way.
2. How large the trees grow. Tokens are admitted in order of survival, over the whole batch, for as
   long as each raises the expected tokens per second. In a full batch that may be none.

A request that sets `draft_tokens` gets that many tokens from all drafters, and nothing is timed.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from mercury.engine.decoding.base import Decoder
from mercury.engine.decoding.speculative import SpeculativeDecoder
from mercury.engine.drafting.costs import CostCurve, measure_costs
from mercury.engine.drafting.draft_models import DraftModel
from mercury.engine.drafting.state import DraftingState, TreeAverages
from mercury.engine.drafting.tree import DraftTree, grow
from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.model_runner import ModelRunner
from mercury.engine.sequence import Sequence
from mercury.kernels.sampling import SamplingParams

_EXPLORATION_SHARE = 0.01  # of the time
_AVERAGED_PASSES = 48
_HOPED_FOR_TOKENS = 3  # A network is assumed to draft this many right, until it has been tried.
# If even a token this likely would not pay for its row, the few that might are not worth a search.
_HIGH_SURVIVAL = 0.75
# The engine's own Python is no part of a `CostCurve`. It takes about this long in each pass,
# whatever the model, and so matters only beside a very small one.
_SECONDS_PER_SEQUENCE = 1e-4
_SECONDS_PER_DRAFTED_TOKEN = 3e-5

_Speculating = dict[Sequence, SpeculativeDecoder]


@dataclasses.dataclass
class _Load:
    """The work and the yield of the coming pass. Prompts are left out, since they are read once."""

    rows: float = 0
    pairs: float = 0  # of a row and a key
    tokens: float = 0  # that it is expected to commit
    other_seconds: float = 0  # in the draft model and in Python

    def plus(self, context: float, drafted: float, accepted: float, masks: int = 0) -> "_Load":
        """Return the load with more drafted tokens and masks, which each see `context` keys."""
        rows = drafted + masks
        return _Load(
            self.rows + rows,
            self.pairs + rows * context,
            self.tokens + accepted,
            self.other_seconds + drafted * _SECONDS_PER_DRAFTED_TOKEN,
        )

    def seconds(self, costs: CostCurve) -> float:
        return costs(self.rows, self.pairs) + self.other_seconds

    def rate(self, costs: CostCurve) -> float:
        return self.tokens / self.seconds(costs)


class DraftPlanner:
    """Gives each `SpeculativeDecoder` of one engine its next draft."""

    def __init__(
        self, state: DraftingState, runner: ModelRunner, scratch_cache: Callable[[], KVCache]
    ) -> None:
        self._state = state
        self._runner = runner
        self._scratch_cache = scratch_cache
        self._draft_model = DraftModel.of(runner.draft_runner) if runner.draft_runner else None

    def draft(self, cache: KVCache, batch: dict[Sequence, Decoder]) -> None:
        """Set the drafts of `batch`, the sequences that are likely to be in the next pass."""
        speculating = {x: y for x, y in batch.items() if isinstance(y, SpeculativeDecoder)}
        if not speculating:
            return
        adaptive = {x: y for x, y in speculating.items() if x.options.draft_tokens is None}
        with_networks = {x: y for x, y in speculating.items() if x.options.draft_tokens}
        load = _Load()
        if adaptive:
            load = self._load_without_drafts(batch)
            optional = {x: y for x, y in adaptive.items() if y.can_use_networks}
            if optional and self._networks_pay(load, optional):
                with_networks |= optional
        for sequence, decoder in speculating.items():
            decoder.start_draft(sequence, sequence in with_networks)
        self._run_draft_model(cache, with_networks)

        for sequence, decoder in speculating.items():
            if sequence not in adaptive:
                grow([decoder.tree], lambda tree, survival: True)
        if adaptive:
            self._grow_while_faster(load, speculating, adaptive, with_networks)
        for sequence, decoder in speculating.items():
            decoder.finish_draft(sequence)

    def _load_without_drafts(self, batch: dict[Sequence, Decoder]) -> _Load:
        load = _Load(tokens=len(batch), other_seconds=len(batch) * _SECONDS_PER_SEQUENCE)
        for sequence, decoder in batch.items():
            rows = 1
            if not isinstance(decoder, SpeculativeDecoder):
                rows += max(len(decoder.plan(sequence).input.tokens) - sequence.num_committed, 0)
            load.rows += rows
            load.pairs += rows * sequence.num_committed
        return load

    def _networks_pay(self, load: _Load, sequences: _Speculating) -> bool:
        """Return whether `sequences` should draft with their networks in this pass."""
        costs, state, count = self._costs(), self._state, len(sequences)
        context = sum(sequence.num_committed for sequence in sequences) / count

        def predicted(uses_networks: bool, masks: int = 0) -> _Load:
            average = self._averages(load, uses_networks)
            return load.plus(context, count * average.rows, count * average.accepted, masks)

        without = predicted(False)
        noisy_rows = sum(decoder.noisy_block_size for decoder in sequences.values())
        with_networks = predicted(True, noisy_rows)
        with_networks.other_seconds += self._draft_model_seconds(sequences)
        pays = with_networks.rate(costs) > without.rate(costs)
        faster, slower = (with_networks, without) if pays else (without, with_networks)

        state.exploration_seconds += _EXPLORATION_SHARE * faster.seconds(costs)
        lost_seconds = slower.seconds(costs) - slower.tokens / faster.rate(costs)
        if state.exploration_seconds < lost_seconds:
            return pays
        state.exploration_seconds = 0
        return not pays

    def _averages(self, load: _Load, uses_networks: bool) -> TreeAverages:
        """The best size of a tree depends on the load, so each power of two has its averages."""
        key = int(load.rows).bit_length(), uses_networks
        if key not in self._state.tree_averages:
            initial = _HOPED_FOR_TOKENS if uses_networks else 0
            self._state.tree_averages[key] = TreeAverages(initial, initial)
        return self._state.tree_averages[key]

    def _run_draft_model(self, cache: KVCache, sequences: _Speculating) -> None:
        if self._draft_model is None:
            return
        requests = {y: request for x, y in sequences.items() if (request := y.draft_request(x))}
        if requests:
            decoders = list(requests)
            for index, guesser in self._draft_model.guessers(cache, [*requests.values()]).items():
                decoders[index].take_guesser(guesser)

    def _grow_while_faster(
        self,
        bare: _Load,
        speculating: _Speculating,
        adaptive: _Speculating,
        with_networks: _Speculating,
    ) -> None:
        costs, load = self._costs(), dataclasses.replace(bare)
        load.other_seconds += self._draft_model_seconds(with_networks)
        for decoder in speculating.values():
            tree = decoder.tree
            if tree.nodes or decoder.num_masks:
                drafted = len(tree.nodes)
                load = load.plus(tree.context, drafted, tree.expected_tokens, decoder.num_masks)
        rate = load.rate(costs)

        def admit(tree: DraftTree, survival: float) -> bool:
            nonlocal load, rate
            load = load.plus(tree.context, 1, survival)
            before, rate = rate, load.rate(costs)
            return rate > before

        trees = [decoder.tree for decoder in adaptive.values()]
        if load.plus(min(tree.context for tree in trees), 1, _HIGH_SURVIVAL).rate(costs) > rate:
            grow(trees, admit)
        window = _AVERAGED_PASSES * len(adaptive)
        for sequence, decoder in adaptive.items():
            if decoder.can_use_networks and sequence.forward_passes:
                averages = self._averages(bare, decoder.networks_guessed)
                averages.add(len(decoder.tree.nodes), decoder.tree.expected_tokens, window)

    def _draft_model_seconds(self, sequences: _Speculating) -> float:
        contexts = [x.num_committed for x, y in sequences.items() if y.has_draft_model]
        if self._draft_model is None or not contexts:
            return 0.0
        if self._state.draft_costs is None:
            cache, vocab_size = self._scratch_cache(), self._runner.model.config.vocab_size
            self._state.draft_costs = measure_costs(cache, self._draft_model.run_pass, vocab_size)
        mean_context = sum(contexts) / len(contexts)
        return self._draft_model.seconds(self._state.draft_costs, len(contexts), mean_context)

    def _costs(self) -> CostCurve:
        if self._state.costs is None:
            vocab_size = self._runner.model.config.vocab_size
            self._state.costs = measure_costs(self._scratch_cache(), self._run_pass, vocab_size)
        return self._state.costs

    def _run_pass(self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray) -> None:
        hidden = self._runner.run(cache, metadata, {"tokens": tokens}, has_draft_model=True)
        zeros = torch.zeros(len(hidden), device=hidden.device)
        greedy = SamplingParams(zeros, zeros + 1, zeros.long(), least_top_p=1)
        self._runner.model.head.sample(hidden, greedy).token.tolist()
