"""Reads and writes JSON Lines. A line that cannot be read affects no other."""

import io
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

PROMPTS_HELP = 'JSON Lines, each with a "prompt"'  # what `read_prompts` takes
MAX_LINE_CHARS = 8 << 20
_MAX_DEPTH = 100  # Python could read somewhat deeper values than it can write back
_TOO_DEEP = f"It is nested more than {_MAX_DEPTH} levels deep."
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of bytes that are not UTF-8
_ARRAY_OF_OBJECTS = re.compile(r"[\s\ufeff]*\[\s*(\{|$)")


class Line(NamedTuple):
    number: int  # from 1, blank lines included
    text: str  # cut short if it is too long

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_LINE_CHARS:
            raise ValueError(f"It is longer than the limit of {MAX_LINE_CHARS} characters.")
        if found := _UNDECODED.search(self.text):
            raise ValueError(f"It is not UTF-8 at column {found.end()}. Save the file as UTF-8.")
        try:
            # Joining files leaves their byte-order marks in the middle.
            record = json.loads(self.text.lstrip("\ufeff").rstrip(), object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            remedy = "Each line must hold one whole object."
            raise ValueError(f"It is not JSON: {error.msg} (column {error.colno}). {remedy}") from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        if _depth(record) > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if not isinstance(record, dict):
            raise ValueError('It must be one JSON object, such as {"prompt": "Hello"}.')
        return record


def read_lines(path: Path) -> Iterator[Line]:
    """Yields the lines that are not blank."""
    with path.open("rb") as raw:
        try:
            lines = _split(io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape"))
            if _opens_an_array(first := [*itertools.islice(lines, 2)]):
                raise ValueError(
                    f"{path} is one JSON array, and must be JSON Lines: an object on each line, with no"
                    " brackets around them and no commas between. jq -c '.[]' converts it."
                )
            yield from itertools.chain(first, lines)
        except UnicodeError as error:
            raise ValueError(f"{path} is damaged ({error}). Save it again, as UTF-8.") from None


def read_prompts(path: Path) -> list[str]:
    prompts = []
    for line in read_lines(path):
        try:
            prompts.append(line.parse().get("prompt"))
            if not isinstance(prompts[-1], str):
                raise ValueError('It must have a text under "prompt".')
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return list(map(str, prompts))


def _opens_an_array(first: list[Line]) -> bool:
    """An array that ends on the first of several lines is only a bad line."""
    if not (first and _ARRAY_OF_OBJECTS.match(first[0].text)):
        return False
    return len(first) == 1 or not first[0].text.rstrip().endswith("]")


def _split(file: TextIO) -> Iterator[Line]:
    for number, start in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
        rest = start
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE_CHARS)
        if start.strip().strip("\ufeff") or len(start) > MAX_LINE_CHARS:
            yield Line(number, start.removesuffix("\n"))


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def to_json(value: Any) -> str:
    return json.dumps(_without_infinities(value))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while nested := [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]:
        depth, level = depth + 1, [item for items in nested for item in items]
    return depth


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if name in record:
            raise ValueError(f"It gives {name!r} twice.")
        record[name] = value
    return record


def _without_infinities(value: Any) -> Any:
    """JSON has no -inf, so such a logprob becomes null."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
