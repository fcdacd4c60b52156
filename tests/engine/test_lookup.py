"""The host's text stream, and prompt lookup on the device."""

import numpy as np
import pytest

from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.proposers import NgramProposer
from tpu_spec.runtime.text_stream import TextStream


def stream_text(tokenizer, token_ids, stops=(), min_tokens=0):
    stream, pieces = TextStream(tokenizer, tokenizer.encode("é"), stops), []
    for index, token in enumerate(token_ids):
        if stream.add(token, may_stop=index >= min_tokens):
            break
        pieces.append(stream.release(is_final=False))
    return [*pieces, stream.release(is_final=True)]


def test_any_tokens_stream_as_their_whole_text(target):
    tokenizer, rng = Tokenizer(target), np.random.default_rng(0)
    assert stream_text(tokenizer, tokenizer.encode("a€b")) == ["a", "", "", "€", "b", ""]
    for _ in range(200):
        token_ids = rng.integers(0, 270, 12).tolist()
        assert "".join(stream_text(tokenizer, token_ids)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("stops", "min_tokens", "expected"),
    [
        (["€b"], 0, "a€a"),
        (["bc", "€bc"], 0, "a€a"),
        (["a"], 0, ""),
        (["a"], 1, "a€"),
        (["é", "cd"], 0, "a€a€bc"),
    ],
)
def test_text_ends_before_the_first_stop_string(target, stops, min_tokens, expected):
    tokenizer = Tokenizer(target)
    assert "".join(stream_text(tokenizer, tokenizer.encode("a€a€bc"), stops, min_tokens)) == expected


def looked_up(sequence, min_ngram):
    for size in range(4, min_ngram - 1, -1):
        for end in range(len(sequence) - 1, size - 1, -1):
            if sequence[end - size : end] == sequence[-size:]:
                return (sequence[end:] * 5)[:5]
    return [-1] * 5


@pytest.mark.parametrize(("min_ngram", "tokens_per_pass"), [(1, 5), (3, 5), (1, 24)])
def test_lookup_copies_what_followed_the_longest_and_latest_match(monkeypatch, min_ngram, tokens_per_pass):
    monkeypatch.setattr("tpu_spec.proposers.ngram._TOKENS_PER_PASS", tokens_per_pass)
    rng = np.random.default_rng(1)
    token_ids, lengths = rng.integers(0, 4, (300, 24), np.int32), rng.integers(1, 25, 300, np.int32)
    expected = [
        looked_up(row[:length].tolist(), min_ngram) for row, length in zip(token_ids, lengths, strict=True)
    ]
    assert NgramProposer(min_ngram=min_ngram).guess(token_ids, lengths, 5).tolist() == expected
