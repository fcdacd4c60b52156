"""Finds stop strings in a growing text, in time linear in the text however long they are."""

import collections
from collections.abc import Iterable


class StopStrings:
    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._by_first_character = collections.defaultdict(list)
        for stop in set(stop_strings):
            self._by_first_character[stop[0]].append(_Matcher(stop))
        self._begun: set[_Matcher] = set()
        self._length = 0

    def feed(self, text: str) -> int | None:
        """Returns where the earliest stop string starts, of those that end in this part of the text."""
        starts = []
        for end, character in enumerate(text, start=self._length + 1):
            matchers = self._begun.union(self._by_first_character.get(character, ()))
            starts += [end - len(matcher.stop) for matcher in matchers if matcher.advance(character)]
            self._begun = {matcher for matcher in matchers if matcher.num_matched}
        self._length += len(text)
        return min(starts, default=None)

    @property
    def settled_length(self) -> int:
        """How much of the text can no longer turn out to start a stop string."""
        return self._length - max((matcher.num_matched for matcher in self._begun), default=0)


class _Matcher:
    """Knuth, Morris and Pratt's search, whose table is built only as far as the text has matched."""

    def __init__(self, stop: str) -> None:
        self.stop, self.num_matched = stop, 0
        self._borders = [0, 0]  # for each prefix's length, that of its longest suffix that is a prefix too

    def advance(self, character: str) -> bool:
        """Returns whether the whole string ends at this character."""
        count = self._extended(self.num_matched, character)
        if count == len(self._borders):
            self._borders.append(self._extended(self._borders[-1], character))
        is_whole = count == len(self.stop)
        self.num_matched = self._borders[count] if is_whole else count
        return is_whole

    def _extended(self, count: int, character: str) -> int:
        while count and self.stop[count] != character:
            count = self._borders[count]
        return count + (self.stop[count] == character)
