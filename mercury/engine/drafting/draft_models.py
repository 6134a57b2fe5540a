"""Run a draft model for a batch of sequences, between two passes of the target.

The target's passes have cached the draft model's keys for every committed token but the last. The
keys that a draft model writes here, for that token and for later positions, are scratch.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.drafting.costs import CostCurve
from mercury.engine.drafting.mixture import Guess
from mercury.engine.drafting.tree import Path
from mercury.engine.kv_cache.attention_metadata import AttentionMetadata, attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, KVCache
from mercury.engine.kv_cache.spans import PassInput, Span
from mercury.engine.model_runner import ModelRunner
from mercury.kernels.matmul import linear
from mercury.model.block_drafter import BlockDrafter

# It returns the draft model's guess at the token after a path, or None if it has none.
Guesser = Callable[[Path], Guess | None]

_CANDIDATES = 8  # for each position
_MIN_PROBABILITY = 0.02
_PRIOR_ODDS = 6.0
_CONFIDENCE_LEVELS = 4  # by which its guesses are calibrated apart
_MAX_CAUSAL_STEPS = 6
_USUAL_CAUSAL_STEPS = 3
_MIN_CAUSAL_SURVIVAL = 0.4  # A causal model takes another step only after a chain this likely.


class DraftRequest(NamedTuple):
    """What a draft model needs of one sequence."""

    table: BlockTable
    tokens: np.ndarray  # the committed ones
    room: int  # the positions that the sequence has after those
    max_depth: int
    last_hidden: Tensor  # [width]: the target's state from which the last token was drawn


class DraftModel(abc.ABC):
    """The way in which one kind of draft model is run."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    @staticmethod
    def of(runner: ModelRunner) -> "DraftModel":
        is_block = isinstance(runner.model, BlockDrafter)
        return _BlockDraftModel(runner) if is_block else _CausalDraftModel(runner)

    @abc.abstractmethod
    def guessers(self, cache: KVCache, requests: Sequence[DraftRequest]) -> dict[int, Guesser]:
        """Return a guesser by the index of each request for which the cache has room."""

    @abc.abstractmethod
    def seconds(self, costs: CostCurve, num_requests: int, context: float) -> float:
        """Return what `guessers` takes, for requests with a mean of `context` tokens."""

    @abc.abstractmethod
    def _hidden(self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray) -> Tensor:
        """Run one pass over `tokens` with no other input."""

    def run_pass(self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray) -> None:
        """Do the work of one pass, for `measure_costs`."""
        self._runner.model.head.logits(self._hidden(cache, metadata, tokens))[0, 0].item()


class _BlockDraftModel(DraftModel):
    """Fills a block of masks in one pass."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        assert isinstance(runner.model, BlockDrafter)
        self._model = runner.model
        self._head = runner.model.head

    def seconds(self, costs: CostCurve, num_requests: int, context: float) -> float:
        rows = num_requests * self._model.block.block_size
        return costs(rows, rows * context)

    def guessers(self, cache: KVCache, requests: Sequence[DraftRequest]) -> dict[int, Guesser]:
        block = self._model.block
        spans: dict[int, Span] = {}
        tokens, places, predicting, states = list[int](), list[int](), [], []
        for index, request in enumerate(requests):
            masks = [block.mask_token_id] * min(block.block_size - 1, request.room)
            ids = np.concatenate([request.tokens, np.array(masks, np.int64)])
            span = _reserve(cache, request, PassInput(ids, len(request.tokens) - 1))
            if span is None:
                continue
            first_predicting = span.start if block.logit_shift else span.start + 1
            predicting.append((len(spans), np.arange(first_predicting, span.stop)))
            spans[index] = span
            tokens += ids[span.start :].tolist()
            places += range(len(masks) + 1)
            states += [request.last_hidden] * (len(masks) + 1)
        cache.allocate()
        if not spans:
            return {}
        inputs = {
            "tokens": np.array(tokens),
            "place": np.array(places),
            "last_hidden": torch.stack(states).float().numpy(force=True),
        }
        metadata = attention_metadata(cache, list(spans.values()), predicting)
        hidden = self._runner.run(cache, metadata, inputs)
        guess_at = self._guesses(hidden)

        def guesser(first_row: int, depth: int, given: int, path: Path) -> Guess | None:
            if len(path) >= depth:
                return None
            return guess_at(first_row + len(path), path[-1] if path else given)

        guessers: dict[int, Guesser] = {}
        first_row = 0
        for index, (_, positions) in zip(spans, predicting, strict=True):
            given = int(requests[index].tokens[-1])
            guessers[index] = functools.partial(guesser, first_row, len(positions), given)
            first_row += len(positions)
        return guessers

    def _guesses(self, hidden: Tensor) -> Callable[[int, int], Guess | None]:
        """Return a function from a row of `hidden` and the token before it to a guess."""
        logits = self._head.logits(hidden).float()
        correction, vocabulary = self._model.correction, self._model.block.vocabulary
        if correction is None:
            guesses = _likeliest(logits, vocabulary)
            return lambda row, token_before: guesses[row]
        tables = self._model.correction_tables
        from_hidden = correction.from_hidden(hidden.to(self._model.dtype)).float()
        # On a single row, NumPy's operations take much less time than PyTorch's.
        uncorrected, by_row, by_token = (
            x.numpy(force=True) for x in (logits, from_hidden, tables.by_token)
        )

        def guess_at(row: int, token_before: int) -> Guess | None:
            half = (by_row[row] + by_token[token_before]) / 2
            activation = torch.from_numpy(half + half * np.tanh(half))  # This is SiLU.
            change = linear(activation[None], tables.to_logits, tables.scale)
            corrected = uncorrected[row] + change.numpy()[0]
            probabilities = np.exp(corrected - corrected.max())
            probabilities /= probabilities.sum()
            # For one row, a threshold is several times faster than a top-k.
            (likely,) = (probabilities >= _MIN_PROBABILITY).nonzero()
            pairs = zip(probabilities[likely].tolist(), likely.tolist(), strict=True)
            return _guess(sorted(pairs, reverse=True)[:_CANDIDATES], vocabulary)

        return guess_at

    def _hidden(self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray) -> Tensor:
        last_hidden = np.zeros((len(tokens), self._model.config.width), np.float32)
        inputs = {"tokens": tokens, "place": np.zeros_like(tokens), "last_hidden": last_hidden}
        return self._runner.run(cache, metadata, inputs)


class _CausalDraftModel(DraftModel):
    """Writes a greedy chain, a token in each pass. The runners-up become leaves of the tree."""

    def seconds(self, costs: CostCurve, num_requests: int, context: float) -> float:
        rows = [num_requests * (step + 1) for step in range(_USUAL_CAUSAL_STEPS)]
        return sum(costs(count, count * context) for count in rows)

    def guessers(self, cache: KVCache, requests: Sequence[DraftRequest]) -> dict[int, Guesser]:
        guesses: dict[int, dict[Path, Guess]] = {index: {} for index in range(len(requests))}
        chains: dict[int, tuple[Path, float]] = dict.fromkeys(guesses, ((), 1.0))
        for _ in range(_MAX_CAUSAL_STEPS):
            spans, tokens = dict[int, Span](), []
            for index, (path, survival) in chains.items():
                request = requests[index]
                if survival < _MIN_CAUSAL_SURVIVAL or len(path) >= request.max_depth:
                    continue
                # The whole chain is fed each time, since the cache keeps no key of a draft.
                ids = np.concatenate([request.tokens, np.array(path, np.int64)])
                pass_input = PassInput(ids, len(request.tokens) - 1, len(path) + 1)
                if span := _reserve(cache, request, pass_input):
                    spans[index] = span
                    tokens.append(ids[span.start :])
            cache.allocate()
            if not spans:
                break
            predicting = [(i, np.array([span.stop - 1])) for i, span in enumerate(spans.values())]
            metadata = attention_metadata(cache, list(spans.values()), predicting)
            hidden = self._hidden(cache, metadata, np.concatenate(tokens))
            found = _likeliest(self._runner.model.head.logits(hidden).float(), None)
            longer = {}
            for index, guess in zip(spans, found, strict=True):
                if guess is not None:
                    path, survival = chains[index]
                    guesses[index][path] = guess
                    token, probability = next(iter(guess.probabilities.items()))
                    longer[index] = (*path, token), survival * probability
            chains = longer
        return {index: by_path.get for index, by_path in guesses.items()}

    def _hidden(self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray) -> Tensor:
        return self._runner.run_on_any_tokens(cache, metadata, tokens)


def _reserve(cache: KVCache, request: DraftRequest, pass_input: PassInput) -> Span | None:
    return cache.reserve(request.table, pass_input._replace(has_draft_model=True))


def _likeliest(logits: Tensor, vocabulary: Sequence[int] | None) -> list[Guess | None]:
    """Return a guess for each row of `logits` [N, the draft model's vocabulary]."""
    probabilities, indices = logits.softmax(1).topk(min(_CANDIDATES, logits.shape[1]))
    rows = zip(probabilities.tolist(), indices.tolist(), strict=True)
    return [_guess(list(zip(*row, strict=True)), vocabulary) for row in rows]


def _guess(candidates: list[tuple[float, int]], vocabulary: Sequence[int] | None) -> Guess | None:
    """Return the guess for pairs of a probability and a row of the head, the likeliest first."""
    probabilities = {
        index if vocabulary is None else vocabulary[index]: probability
        for probability, index in candidates
        if probability >= _MIN_PROBABILITY
    }
    if not probabilities:
        return None
    level = min(int(candidates[0][0] * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
    return Guess(probabilities, ("draft model", level), _PRIOR_ODDS)
