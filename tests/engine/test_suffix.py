"""Suffix lookup, its store of earlier outputs, and the hybrid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine.test_drafts import OPTIONS, PROMPT
from tpu_spec import Engine, SamplingParams
from tpu_spec.proposers.lookup import suffix_store
from tpu_spec.proposers.lookup.ngram import longest_match

VOCAB_SIZE = 1000


def plain_match(sequence, max_length, num_drafts):
    for size in range(max_length, 0, -1):
        for end in range(len(sequence) - 1, size - 1, -1):
            if sequence[end - size : end] == sequence[-size:]:
                return size, (sequence[end:] * num_drafts)[:num_drafts]
    return 0, [-1] * num_drafts


def test_the_longest_match_wins_and_the_latest_among_equals():
    rng = np.random.default_rng(0)
    token_ids, lengths = (rng.random((200, 90)) < 0.1).astype(np.int32), rng.integers(1, 91, 200)
    match = jax.jit(longest_match, static_argnums=(2, 3))(token_ids, lengths, 24, 5)
    expected = [plain_match(row[:n].tolist(), 24, 5) for row, n in zip(token_ids, lengths, strict=True)]
    assert list(zip(match.length.tolist(), match.continuation.tolist(), strict=True)) == expected
    assert {0, 24} <= set(match.length.tolist())


_remember = jax.jit(suffix_store.remember, static_argnums=4)
_recall = jax.jit(suffix_store.recall, static_argnums=(3, 4))


def padded(sequences):
    rows = np.array([sequence + [0] * (40 - len(sequence)) for sequence in sequences], np.int32)
    return rows, np.array([len(sequence) for sequence in sequences], np.int32)


def store_of(sequences, num_new, size=4096):
    store = jnp.zeros(suffix_store.store_shape(size).shape, jnp.uint32)
    return _remember(store, *padded(sequences), np.full(len(sequences), num_new), 4)


def test_the_store_continues_from_the_longest_context_and_holds_only_outputs():
    store = store_of([[1, 2, 3, 4, 5, 10, 11, 12, 13], [9, 9, 9, 4, 5, 20, 21, 22, 23]], num_new=4)
    queries = [[7, 1, 2, 3, 4, 5], [8, 9, 4, 5], [9, 9, 9, 4, 5, 20, 21], [1, 2, 3], [6, 5]]
    match = _recall(store, *padded(queries), 3, VOCAB_SIZE)
    assert match.length.tolist() == [5, 3, 24, 0, 0]
    assert match.continuation.tolist() == [[10, 11, 12], [20, 21, 22], [22, 23, -1], [-1] * 3, [-1] * 3]


def test_a_full_store_forgets_and_invents_nothing():
    sequences = np.random.default_rng(0).integers(0, VOCAB_SIZE, (500, 30)).tolist()
    store = store_of(sequences, num_new=1, size=20)
    first = _recall(store, *padded([sequence[:-1] for sequence in sequences]), 1, VOCAB_SIZE).continuation
    kept = [(token, row[-1]) for (token,), row in zip(first.tolist(), sequences, strict=True) if token >= 0]
    assert 20 < len(kept) <= store.size
    assert all(token == wanted for token, wanted in kept)


def test_a_scope_finds_only_its_own_entries_and_fills_as_many_whatever_its_words():
    rng = np.random.default_rng(0)
    sequences = rng.integers(0, VOCAB_SIZE, (100, 30)).tolist()
    ours, theirs = (np.tile(rng.integers(1, 2**32, 4, np.uint32), (100, 1)) for _ in range(2))

    def write(scopes):
        empty = jnp.zeros(suffix_store.store_shape(20).shape, jnp.uint32)
        return _remember(empty, *padded(sequences), np.full(100, 1), 4, scopes)

    def read(store, scopes):
        contexts = padded([sequence[:-1] for sequence in sequences])
        return _recall(store, *contexts, 1, VOCAB_SIZE, scopes).continuation[:, 0].tolist()

    assert len({np.count_nonzero(write(scopes)) for scopes in (ours, theirs, None)}) == 1
    found = [(token, row[-1]) for token, row in zip(read(write(ours), ours), sequences, strict=True)]
    assert sum(token == wanted for token, wanted in found) == sum(token >= 0 for token, _ in found) > 50
    assert read(write(ours), theirs) == read(write(None), 0 * ours) == [-1] * 100
    assert not write(0 * ours).any()
    # The same text takes other places, so a guess at another scope's text is not the one that gets evicted.
    assert not np.array_equal(write(ours) == 0, write(theirs) == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "remembers"),
    [
        ({}, True),
        pytest.param({"draft_config": {"store_tokens": 0}}, False, marks=pytest.mark.exhaustive),
        ({"method": "rejection"}, False),
    ],
)
def test_a_second_run_is_drafted_from_the_first_only_under_coupled(target, options, remembers):
    engine = Engine.from_pretrained(target, draft="suffix", num_speculative_tokens=7, **OPTIONS | options)
    params = SamplingParams(seed=3, max_tokens=41, ignore_eos=True)
    first, second = (engine.generate([PROMPT], params)[0] for _ in range(2))
    assert first.token_ids == second.token_ids
    assert first.num_target_steps > 30
    assert second.num_target_steps == (1 + 40 // 8 if remembers else first.num_target_steps)


@pytest.mark.parametrize(
    ("draft", "config", "named"),
    [
        ([], None, "a list of 'suffix' and one"),
        (["ngram", "mtp"], None, "a list of 'suffix' and one"),
        (["suffix", "suffix"], None, "a list of 'suffix' and one"),
        (["suffix", None], None, "a list of 'suffix' and one"),
        (3, None, "draft=3"),
        ("suffix", {"store_tokens": -1}, "store_tokens"),
        ("suffix", {"norm_output": True}, "norm_output"),
        ("suffix", {"sure_match": 3}, "second drafter"),
        (["suffix", "mtp"], {"sure_match": 25}, "sure_match"),
        ("ngram", {"store_tokens": 0}, "store_tokens"),
        ("mtp", {"store_tokens": 0}, "store_tokens"),
    ],
)
def test_a_bad_draft_is_named(target, draft, config, named):
    with pytest.raises(ValueError, match=named):
        Engine.from_pretrained(target, draft=draft, draft_config=config)
