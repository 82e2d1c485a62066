"""Chooses one sequence's drafts: a copy of what followed its last tokens before, the draft head's guesses, or none.

It takes whichever promises the most tokens for the step's cost, by this sequence's own record and nothing else, so
that a request runs the same steps each time.
"""

import numpy as np

from vllm_graft.models.interface import GUESS

MOST_DRAFTS = 7
_LONGEST_MATCH = 32  # tokens compared
_CANDIDATES = 256  # the latest places that are compared
_COPY_PRIORS = [0.2, 0.35, 0.6, 0.8, 0.9]  # after a match of 2, 4, 8, 16 and 32 tokens or more
_HEAD_PRIORS = [0.75, 0.65, 0.55, 0.5, 0.4, 0.4, 0.4]  # for its first guess, its second, ...
_HEAD_COST = 0.1  # of a pass, as a share of a plain step: mostly the output head, a sixth of Qwen3.6's reads or less
_TRIAL_INTERVAL = 32  # steps between trials of one more guess than seems to pay


class Rate:
    """A running share of successes, in which the last ten or so count."""

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, 2.0

    def note(self, success: bool) -> None:
        self._weight = 0.9 * self._weight + 1
        self.value += (success - self.value) / self._weight


class Drafter:
    def __init__(self, tokens: list[int], most_length: int, has_head: bool, cost: float) -> None:
        """`tokens` is the sequence's own list. `cost` is what one more token adds to a step, as a share of it."""
        self.tokens, self.cost, self._most_length = tokens, cost, most_length
        self._copy_rates = [Rate(prior) for prior in _COPY_PRIORS]
        self._head_rates = [Rate(prior) for prior in _HEAD_PRIORS] if has_head else []
        self._array, self._known = np.empty(0, dtype=np.int32), 0
        self._copied: list[tuple[int, Rate]] = []
        self._until_trial = _TRIAL_INTERVAL

    def propose(self, most: int) -> list[int]:
        for token, (copied, rate) in zip(self.tokens[self._known :] if self._copied else (), self._copied):
            rate.note(token == copied)  # a copy is judged whether or not it was sent
            if token != copied:
                break
        self._copied = self._look_up(most)
        copy_gain, copies = _best([rate for _, rate in self._copied], self.cost)
        head_gain, guesses = _best(self._head_rates[:most], self.cost + _HEAD_COST)
        if copy_gain > head_gain:
            return [token for token, _ in self._copied[:copies]]
        self._until_trial -= 1
        return [GUESS] * min(guesses + (self._until_trial <= 0), most, len(self._head_rates))

    def learn(self, sent: list[int], accepted: int) -> None:
        for number, (draft, rate) in enumerate(zip(sent[: accepted + 1], self._head_rates)):
            if draft == GUESS:
                rate.note(number < accepted)
        if self._until_trial <= 0 and accepted < len(sent):
            self._until_trial = _TRIAL_INTERVAL

    def _look_up(self, most: int) -> list[tuple[int, Rate]]:
        """What followed the longest earlier match of the last tokens, each with the record of matches so long."""
        if not self._known:  # the front is padding, which matches nothing
            self._array = np.empty(_LONGEST_MATCH + self._most_length, dtype=np.int32)
            self._array[:_LONGEST_MATCH] = -1
        array, end = self._array, _LONGEST_MATCH + len(self.tokens)
        array[_LONGEST_MATCH + self._known : end], self._known = self.tokens[self._known :], len(self.tokens)
        places = np.flatnonzero(array[: end - 1] == array[end - 1])
        places = places[array[places - 1] == array[end - 2]][::-1][:_CANDIDATES]
        if not len(places):
            return []
        back = np.arange(_LONGEST_MATCH)
        lengths = (array[places[:, None] - back] == array[end - 1 - back]).cumprod(1).sum(1)
        following, length = array[places[lengths.argmax()] + 1 : end][:most].tolist(), int(lengths.max())
        rates = (self._copy_rates[min(length + n, _LONGEST_MATCH).bit_length() - 2] for n in range(most))
        return list(zip(following * most, rates))  # a match that reaches the end goes on as a loop


def _best(rates: list[Rate], cost: float) -> tuple[float, int]:
    """The most tokens to expect for the time of a plain step, and the number of drafts that gives them."""
    best, chance, expected = (1.0, 0), 1.0, 1.0
    for count, rate in enumerate(rates, 1):
        chance *= rate.value
        expected += chance
        best = max(best, (expected / (1 + cost * count), count))
    return best
