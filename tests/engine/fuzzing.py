"""Seeded Hypothesis, and strategies that damage JSON values and files."""

import contextlib
import json
import math

import hypothesis
from hypothesis import strategies as st

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3.0, 0.5, 1e-320, 1e30, 1e308, 2**31 - 1, 2**31, 2**64, 2**1024 - 1,
    10**400, math.nan, math.inf, -math.inf, "", "1", "false", "a\nb", "\0", "\ud800", [], [None], [0],
    [-1, 2**70], [[1]], ["a"], [{}], {}, {"a": 1}, {"1": []}, {"type": "text"},
]  # fmt: skip
REMOVED = object()


def seeded(num_examples):
    """Settings under which neither chance, earlier runs nor the machine's load changes the result."""
    return hypothesis.settings(
        max_examples=num_examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )


@st.composite
def mutated(draw, *values):
    """A copy of one of these objects or lists, in which one part, at any depth, is replaced or removed."""
    copy = draw(st.sampled_from(values)).copy()
    key = draw(st.sampled_from([*copy] if isinstance(copy, dict) else range(len(copy))))
    if copy[key] and isinstance(copy[key], dict | list) and draw(st.booleans()):
        copy[key] = draw(mutated(copy[key]))
    else:
        copy[key] = draw(st.sampled_from([REMOVED, *ODD_VALUES]))
    if copy[key] is REMOVED:
        del copy[key]
    return copy


@st.composite
def mutated_bytes(draw, *values):
    """One line of JSON with a wrong part, or sometimes with wrong bytes."""
    if draw(st.sampled_from([True] * 4 + [False])):
        return json.dumps(draw(mutated(*values))).encode()
    data = json.dumps(draw(st.sampled_from(values))).encode()
    start, length = draw(st.integers(1, len(data) - 1)), draw(st.integers(1, 9))
    wrong = draw(st.sampled_from([b"", b"\xff", b"\0", b'"', b"[" * 5000]))
    return data[:start] + wrong + data[start + length :]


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
