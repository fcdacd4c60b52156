"""Spoils JSON values and files at random."""

import contextlib
import json
import math

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3.0, 0.5, 1e-320, 1e30, 1e308, 2**31 - 1, 2**31, 2**64, 2**1024 - 1,
    10**400, math.nan, math.inf, -math.inf, "", "1", "false", "a\nb", "\0", "\ud800", [], [None], [0],
    [-1, 2**70], [[1]], ["a"], [{}], {}, {"a": 1}, {"1": []}, {"type": "text"},
]  # fmt: skip


def mutated(rng, value):
    """Returns a copy of an object or a list in which one part, at any depth, is replaced or removed."""
    copy = value.copy()
    key = rng.choice([*copy] if isinstance(copy, dict) else range(len(copy)))
    if copy[key] and isinstance(copy[key], dict | list) and rng.random() < 0.7:
        copy[key] = mutated(rng, copy[key])
    elif rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = rng.choice(ODD_VALUES)
    return copy


def mutated_bytes(rng, value):
    """Returns one line of JSON with a wrong part, or sometimes with wrong bytes."""
    if rng.random() < 0.8:
        return json.dumps(mutated(rng, value)).encode()
    data = json.dumps(value).encode()
    start = rng.randrange(1, len(data))
    return (
        data[:start]
        + rng.choice([b"", b"\xff", b"\0", b'"', b"[" * 5000])
        + data[start + rng.randint(1, 9) :]
    )


@contextlib.contextmanager
def one_line_errors(outcomes):
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError or "\n" in str(error) or not any(x in str(error) for x in _NAMES):
            raise
        outcomes.add("error")
    else:
        outcomes.add("result")


_NAMES = (".json", "head", "tensor", "template", "d2t")  # an error from deep inside a library names no file
