"""Suffix lookup: guess that a text goes on as it did where its ending occurred before."""

from collections.abc import Iterable

from mercury.engine.drafting.mixture import Guess

# The lengths of the endings that are looked up, each with the odds that a match is right.
_ODDS_BY_LENGTH = {1: 0.2, 2: 0.5, 3: 0.9, 4: 1.5, 6: 2.5, 10: 6.0}
LONGEST_ENDING = max(_ODDS_BY_LENGTH)
_MAX_FOLLOWERS = 8  # An ending remembers its latest occurrences alone.
_DECAY = 0.8  # An occurrence weighs this much of the one after it.
_SHORTER_MATCH_ODDS = 0.15
_MAX_ENDINGS = 1_000_000  # An index that has more starts afresh, which bounds its memory.

Tokens = tuple[int, ...]


class SuffixIndex:
    """For each ending of a few lengths, the tokens that have followed it, the latest first."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._followers: dict[Tokens, Tokens] = {}

    def add(self, before: Tokens, tokens: Iterable[int]) -> None:
        """Record that `tokens` came after `before`, the last `LONGEST_ENDING` tokens of a text."""
        followers = self._followers
        if len(followers) > _MAX_ENDINGS:
            followers.clear()
        for token in tokens:
            for length in _ODDS_BY_LENGTH:
                if length > len(before):
                    break
                ending = before[-length:]
                followers[ending] = (token, *followers.get(ending, ())[: _MAX_FOLLOWERS - 1])
            before = (*before[1 - LONGEST_ENDING :], token)

    def guesses(self, text: Tokens) -> list[Guess]:
        """Return what followed the longest known ending of `text`, if there is one.

        A second guess comes from the longest of the shorter endings that has other followers.
        """
        matched_length, longest, shorter = 0, Tokens(), Tokens()
        for length in _ODDS_BY_LENGTH:
            followers = self._followers.get(text[-length:]) if length <= len(text) else None
            if followers is None:
                break
            if followers != longest:
                shorter = longest
            matched_length, longest = length, followers
        if not longest:
            return []
        probabilities = _by_recency(longest)
        unanimous_occurrences = min(len(longest), 3) if len(probabilities) == 1 else 0
        kind = self._name, matched_length, unanimous_occurrences
        guesses = [Guess(probabilities, kind, _ODDS_BY_LENGTH[matched_length])]
        if others := tuple(token for token in shorter if token not in probabilities):
            guesses.append(Guess(_by_recency(others), self._name, _SHORTER_MATCH_ODDS))
        return guesses


def _by_recency(followers: Tokens) -> dict[int, float]:
    """Return the distribution of `followers`, in which later occurrences weigh more."""
    if followers.count(followers[0]) == len(followers):
        return {followers[0]: 1.0}
    weights = dict.fromkeys(followers, 0.0)
    weight = (1 - _DECAY) / (1 - _DECAY ** len(followers))
    for token in followers:
        weights[token] += weight
        weight *= _DECAY
    return dict(sorted(weights.items(), key=lambda item: -item[1]))
