"""`sampler=verified`: the drafter that combines every source of guesses that a model has."""

import dataclasses
import math
from collections.abc import Iterable

from mercury.engine.decoding.base import Result
from mercury.engine.decoding.speculative import Drafter
from mercury.engine.drafting.lookup import LONGEST_ENDING, SuffixIndex
from mercury.engine.drafting.mixture import Guess, Mixture
from mercury.engine.drafting.tree import Path
from mercury.engine.sequence import Sequence

_MAX_CONFIDENCE_LEVEL = 8


@dataclasses.dataclass
class CombinedDrafter(Drafter):
    """Drafts with suffix lookup, and with the draft model and the noisy stream where they exist.

    The noisy stream drafts in the pass that verifies the previous draft, on the assumption that
    the whole trunk is right. If it is not, those predictions are void. Both streams draw with a
    position's one set of random numbers, so they often agree where their distributions are close,
    even at a high temperature.
    """

    name = "verified"
    uses_networks = True

    @classmethod
    def ignored_options(cls) -> set[str]:
        return super().ignored_options() - {"draft_lookup"}

    def start(self, sequence: Sequence) -> None:
        lookup = sequence.options.draft_lookup
        self._indices = [] if lookup == "none" else [SuffixIndex("own")]
        if lookup == "shared":
            self._indices.append(self.setup.drafting.shared_text)
        self._num_indexed = 0
        self._ending: Path = ()  # of the indexed tokens
        self._denoised: list[tuple[int, float]] = []  # tokens after those, with their confidence
        self._mixtures: dict[Path, Mixture] = {}

    def next_tokens(self, sequence: Sequence, path: Path) -> Iterable[tuple[int, float]]:
        # The index is kept up only while it is used, which it is not in a queue or a full batch.
        if self._num_indexed < sequence.num_committed:
            self._index_new_tokens(sequence)
        guesses = []
        if self.draft_model is not None and (guess := self.draft_model(path)):
            guesses.append(guess)
        if len(path) < len(self._denoised) and (guess := self._noisy_guess(path)):
            guesses.append(guess)
        for index in self._indices:
            guesses += index.guesses(self._ending + path)
        if not guesses:
            return []
        is_greedy = not sequence.options.temperature
        mixture = self._mixtures[path] = self.setup.drafting.calibration.mixture(guesses, is_greedy)
        # A causal draft model may have more rows in its head than the model has.
        vocab_size = self.setup.model.vocab_size
        return [pair for pair in mixture.probabilities().items() if pair[0] < vocab_size]

    def observe(self, sequence: Sequence, result: Result, all_accepted: bool) -> None:
        is_needed = self._mixtures or sequence.options.draft_lookup == "shared"
        new_tokens = self._index_new_tokens(sequence) if is_needed else ()
        for depth, token in enumerate(new_tokens):
            mixture = self._mixtures.get(new_tokens[:depth])
            if mixture is None:
                break
            mixture.learn(token)
        self._mixtures.clear()
        self._denoised = []
        first = sequence.num_committed - int(result.positions[0])
        if all_accepted and first < len(result.tokens):
            tokens, confidence = result.tokens[first:], result.confidence[first:]
            self._denoised = list(zip(tokens.tolist(), confidence.tolist(), strict=True))

    def _index_new_tokens(self, sequence: Sequence) -> Path:
        new_tokens = tuple(sequence.tokens[self._num_indexed : sequence.num_committed].tolist())
        for index in self._indices:
            index.add(self._ending, new_tokens)
        self._ending = (self._ending + new_tokens)[-LONGEST_ENDING:]
        self._num_indexed = sequence.num_committed
        return new_tokens

    def _noisy_guess(self, path: Path) -> Guess | None:
        """Return the token that was denoised after `path`, unless `path` has left that draft."""
        if path and path[-1] != self._denoised[len(path) - 1][0]:
            return None
        token, confidence = self._denoised[len(path)]
        doubt = max(1 - confidence, 2.0**-_MAX_CONFIDENCE_LEVEL)
        level = int(-2 * math.log2(doubt))
        return Guess({token: 1.0}, ("noisy stream", level), confidence / doubt)
