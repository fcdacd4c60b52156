"""`num_speculative_tokens="auto"`: before each call, picks the K that should give most tokens a second.

It reads no clock. The step times are measured once, so hosts that share them choose alike. It works on
lists, since it runs between two launches, where NumPy's overhead shows in a small model's speed.
"""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_HALF_LIFE_STEPS = 48
# A probe runs the next larger K for a few steps, since a narrow step says nothing of longer drafts.
_PROBE_STEPS = 3
_PROBE_SHARE = 0.015  # of the time
# A probe is a call of its own, whose launch costs a GPU's host more than a small model's extra drafts.
_SECONDS_TO_CHANGE_AND_RETURN = 0.01
_WORTH_A_CHANGE = 1.03  # a smaller gain is mostly the noise of the counts
# A probe that goes this well is repeated at once, until this many drafts speak for it.
_PROMISING_RATE, _ENOUGH_DRAFTS = 0.75, 8


class Choice(NamedTuple):
    k: int
    num_steps: int
    first_k: int  # the first step verifies drafts that the call before it made
    probed_position: int | None = None


class AutoK:
    def __init__(self, widths: Sequence[int], step_seconds: Mapping[int, Sequence[float]]) -> None:
        """`step_seconds` has a time for each of the rising `widths`, by batch bucket."""
        self._widths, self._seconds = list(widths), step_seconds
        # By draft position, fading: the steps that came as far as it, and those that accepted it.
        self._reached, self._accepted = [0.0] * widths[-1], [0.0] * widths[-1]
        self._reached[0], self._accepted[0] = 2, 1.5  # a guess to start from
        self._last_k = widths[-1]
        self._best: int | None = None  # an index of `widths`
        self._seconds_to_spend = math.inf  # on probes
        self._probe_steps_left = 0

    def speeds(self, bucket: int) -> list[float]:
        """Returns a request's tokens a second at each of the widths.

        A position that has seldom been reached is taken to fare like the one before it.
        """
        rate, chance, tokens = 0.0, 1.0, [1.0]
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + rate) / (reached + 1)
            chance *= rate
            tokens.append(tokens[-1] + chance)
        return [tokens[k] / seconds for k, seconds in zip(self._widths, self._seconds[bucket], strict=True)]

    def choose(self, bucket: int, max_steps: int) -> Choice:
        seconds, speeds = self._seconds[bucket], self.speeds(bucket)
        if self._best is None or max(speeds) > _WORTH_A_CHANGE * speeds[self._best]:
            self._best = speeds.index(max(speeds))
        best = self._best
        if best + 1 == len(seconds):
            self._probe_steps_left = 0
        elif self._seconds_to_spend > _probe_seconds(seconds[best], seconds[best + 1]):
            self._seconds_to_spend, self._probe_steps_left = 0, _PROBE_STEPS
        if self._probe_steps_left:
            k, num_steps = self._widths[best + 1], min(max_steps, self._probe_steps_left)
            self._probe_steps_left -= num_steps
        else:
            k, num_steps = self._widths[best], max_steps
            self._seconds_to_spend += _PROBE_SHARE * num_steps * seconds[best]
        first_k, self._last_k = min(k, self._last_k), k
        return Choice(k, num_steps, first_k, self._widths[best] if k > self._widths[best] else None)

    def observe(self, choice: Choice, num_sampled: np.ndarray) -> None:  # i32[steps, B]
        """A step without a draft counts as a rejection, since it took as long."""
        steps = [*filter(any, num_sampled.tolist())]
        reached, accepted = [0] * len(self._reached), [0] * len(self._reached)
        for k, own_steps in ((choice.first_k, steps[:1]), (choice.k, steps[1:])):
            for num_tokens, count in collections.Counter(itertools.chain(*own_steps)).items():
                for position in range(min(num_tokens, k)):
                    reached[position] += count
                    accepted[position] += count * (position < num_tokens - 1)
        fading = 0.5 ** (len(steps) / _HALF_LIFE_STEPS)
        self._reached, self._accepted = (
            [fading * old + new for old, new in zip(*lists, strict=True)]
            for lists in ((self._reached, reached), (self._accepted, accepted))
        )
        at = choice.probed_position
        if at is not None and accepted[at] > _PROMISING_RATE * reached[at]:
            self._seconds_to_spend += math.inf if self._reached[at] < _ENOUGH_DRAFTS else 0


def _probe_seconds(step_seconds: float, wider_step_seconds: float) -> float:
    return _SECONDS_TO_CHANGE_AND_RETURN + _PROBE_STEPS * (wider_step_seconds - step_seconds)
