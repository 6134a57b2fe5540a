"""Combine several drafters' guesses at one token into calibrated probabilities.

The probability that a token will be drawn is modelled as a mixture, with a component for each
guess and one more for "a token that nobody guessed":

    p(token) = sum over guesses of weight[guess] * guess.probabilities[token]

The weights differ by situation, such as how long the matched text is, and whether the guesses
agree. They are fitted by online expectation-maximisation to the tokens that were in fact drawn, so
they follow the model, the temperature and the kind of text. They hold counts alone, and no text.
"""

from collections.abc import Hashable
from typing import NamedTuple

_PRIOR_COUNT = 6.0  # The guesses' priors count as this many observed tokens.
_MAX_COUNT = 300.0  # Older observations fade once a situation has this many.
_UNGUESSED_PROBABILITY = 0.005  # of any one token, under the component for tokens nobody guessed


class Guess(NamedTuple):
    """One drafter's distribution over the next token."""

    probabilities: dict[int, float]  # by token, the likeliest first; they sum to at most 1
    kind: Hashable  # Guesses of one kind are taken to be equally reliable.
    prior_odds: float  # that it is right, until there is evidence


class Mixture(NamedTuple):
    """The guesses at one token, and the counts that weigh them, which their situation shares."""

    guesses: list[Guess]
    counts: list[float]  # one for each guess, and a last one for the tokens that nobody guessed

    def probabilities(self) -> dict[int, float]:
        """Return each guessed token's probability of being the one that is drawn."""
        total, mixed = sum(self.counts), dict[int, float]()
        for guess, count in zip(self.guesses, self.counts, strict=False):
            weight = count / total
            for token, probability in guess.probabilities.items():
                mixed[token] = mixed.get(token, 0.0) + weight * probability
        return mixed

    def learn(self, token: int) -> None:
        """Share one count among the components, by how well each explains the drawn `token`."""
        counts = self.counts
        likelihoods = [guess.probabilities.get(token, 0.0) for guess in self.guesses]
        likelihoods.append(_UNGUESSED_PROBABILITY)
        shares = [count * likelihood for count, likelihood in zip(counts, likelihoods, strict=True)]
        total, fading = sum(shares), min(_MAX_COUNT / sum(counts), 1.0)
        for index, share in enumerate(shares):
            # The floor lets a component recover after a long run of misses.
            counts[index] = max(counts[index] * fading + share / total, 0.01)


class Calibration:
    """The counts of every situation that has occurred."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, list[float]] = {}

    def mixture(self, guesses: list[Guess], is_greedy: bool) -> Mixture:
        """Return the mixture of `guesses`, of which there is at least one."""
        favourite = next(iter(guesses[0].probabilities))
        kinds = [(guess.kind, next(iter(guess.probabilities)) == favourite) for guess in guesses]
        situation = is_greedy, *kinds
        counts = self._counts.get(situation)
        if counts is None:
            odds = [*(guess.prior_odds for guess in guesses), 1.0]
            counts = self._counts[situation] = [_PRIOR_COUNT * x / sum(odds) for x in odds]
        return Mixture(guesses, counts)
