"""Finds stop strings in a growing text, in time linear in the text however long and many they are."""

import bisect
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple


class Match(NamedTuple):
    start: int
    end: int
    stop_string: str


@dataclasses.dataclass(eq=False, slots=True)
class _Prefix:
    """A text that some stop strings start with."""

    length: int
    first: int  # those strings are `stops[first:end]`
    end: int
    shorter: "_Prefix | None" = None  # its longest proper suffix that is such a prefix too
    longest_stop: str = ""  # the longest stop string that it ends with
    num_unsettled: int = 0  # the length of its longest suffix that more text could make a stop string
    longer: "dict[str, _Prefix]" = dataclasses.field(default_factory=dict)


class StopStrings:
    """Aho and Corasick's automaton, built only as far as texts have matched. Many searches share one."""

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._stops = sorted(set(stop_strings))
        self.start = _Prefix(0, 0, len(self._stops))

    def __bool__(self) -> bool:
        return bool(self._stops)

    def advance(self, state: _Prefix, character: str) -> _Prefix:
        """Returns the longest prefix that a text ends with, given that for the text before `character`."""
        missing: list[tuple[_Prefix, int, int]] = []
        prefix: _Prefix | None = state
        while prefix and character not in prefix.longer:
            first, end = self._going_on_with(character, prefix)
            if first < end:
                missing.append((prefix, first, end))
            prefix = prefix.shorter
        found = prefix.longer[character] if prefix else self.start
        for parent, first, end in reversed(missing):
            length = parent.length + 1
            found = parent.longer[character] = _Prefix(
                length,
                first,
                end,
                shorter=found,
                longest_stop=self._stops[first] if len(self._stops[first]) == length else found.longest_stop,
                num_unsettled=length if len(self._stops[end - 1]) > length else found.num_unsettled,
            )
        return found

    def _going_on_with(self, character: str, prefix: _Prefix) -> tuple[int, int]:
        def following(stop: str) -> str:
            return stop[prefix.length : prefix.length + 1]

        first = bisect.bisect_left(self._stops, character, prefix.first, prefix.end, key=following)
        return first, bisect.bisect_right(self._stops, character, first, prefix.end, key=following)


class StopSearch:
    """One text's place in a `StopStrings`."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops, self._state, self._length = stops, stops.start, 0

    def feed(self, text: str) -> list[Match]:
        """Returns the longest stop string for each place in this part of the text where one ends."""
        matches = []
        for end, character in enumerate(text if self._stops else "", start=self._length + 1):
            self._state = self._stops.advance(self._state, character)
            if stop := self._state.longest_stop:
                matches.append(Match(end - len(stop), end, stop))
        self._length += len(text)
        return matches

    @property
    def settled_length(self) -> int:
        """How much of the text can no longer turn out to start a stop string."""
        return self._length - self._state.num_unsettled
