"""Prompt lookup on the device."""

import numpy as np
import pytest

from tpu_spec.proposers import NgramProposer


def looked_up(sequence, min_ngram):
    for size in range(4, min_ngram - 1, -1):
        for end in range(len(sequence) - 1, size - 1, -1):
            if sequence[end - size : end] == sequence[-size:]:
                return (sequence[end:] * 5)[:5]
    return [-1] * 5


@pytest.mark.parametrize(("min_ngram", "tokens_per_pass"), [(1, 5), (3, 5), (1, 24)])
def test_lookup_copies_what_followed_the_longest_and_latest_match(monkeypatch, min_ngram, tokens_per_pass):
    monkeypatch.setattr("tpu_spec.proposers.lookup.ngram._TOKENS_PER_PASS", tokens_per_pass)
    rng = np.random.default_rng(1)
    token_ids, lengths = rng.integers(0, 4, (300, 24), np.int32), rng.integers(1, 25, 300, np.int32)
    expected = [
        looked_up(row[:length].tolist(), min_ngram) for row, length in zip(token_ids, lengths, strict=True)
    ]
    assert NgramProposer(min_ngram=min_ngram).guess(token_ids, lengths, 5).tolist() == expected
