"""Two clients of one engine: the counts of the second say nothing of what the first wrote."""

import dataclasses

import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.twins import twin_of
from tpu_spec import Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles

pytestmark = pytest.mark.slow

PROMPT, OTHER_PROMPT = np.random.default_rng(0).integers(3, tiny.VOCAB, (2, 17)).tolist()
PARAMS = SamplingParams(seed=3, max_tokens=21, ignore_eos=True)
OPTIONS = {"max_num_seqs": 2, "min_batch_bucket": 2, "max_model_len": 64, "block_size": 4, "num_steps": 2}
OPTIONS |= {"num_speculative_tokens": 3, "prefill_chunk_size": 32, "max_prefill_seqs": 1, "dtype": "float32"}


@pytest.fixture(scope="module", params=["suffix", pytest.param("hybrid", marks=pytest.mark.exhaustive)])
def compiled(request, target, head):
    engine = Engine.from_pretrained(
        target, draft=["suffix", head][: 1 + (request.param == "hybrid")], **OPTIONS
    )
    engine.precompile()
    return engine


def counts(engine, cache_salt, prompt=PROMPT, params=PARAMS):
    """Runs a request to its end, beside any others, and returns all that it can count."""
    before = engine.stats().num_cached_tokens
    engine.add_request("counted", prompt, params, cache_salt=cache_salt)
    while engine.has_unfinished_requests():
        for update in engine.step():
            if update.output and update.request_id == "counted":
                samples = update.output.outputs
    drafts = [(x.num_target_steps, x.accepted_by_position, x.drafted_by_position) for x in samples]
    return drafts, engine.stats().num_cached_tokens - before


@pytest.mark.parametrize(
    ("first", "second"), [(None, None), ("a", None), (None, "b"), ("a", "b"), ("a", "a\ud800")]
)
def test_a_second_client_counts_as_on_a_new_engine(compiled, first, second):
    with record_compiles() as compiles:
        expected = counts(twin_of(compiled), second)
        for prompt in (PROMPT, OTHER_PROMPT):
            engine = twin_of(compiled)
            counts(engine, first, prompt)
            assert counts(engine, second) == expected
            engine = twin_of(compiled)
            engine.add_request("still running", prompt, PARAMS, cache_salt=first)
            engine.step(), engine.step()
            assert counts(engine, second) == expected
    assert compiles == []


def test_requests_with_one_salt_share_whatever_came_between(compiled):
    engine = twin_of(compiled)
    ((num_steps, *_),), num_cached = counts(engine, "a")
    assert (num_steps > 15, num_cached) == (True, 0)
    counts(engine, "b")
    assert counts(engine, "a") == ([(6, [5] * 3, [5] * 3)], 16)


def test_generate_shares_with_itself_alone(compiled):
    engine = twin_of(compiled)
    first, second = (engine.generate([PROMPT], PARAMS)[0] for _ in range(2))
    assert (first.num_target_steps > 15, second.num_target_steps) == (True, 6)
    assert engine.stats().num_cached_tokens == 16
    assert [counts(engine, salt) for salt in (None, "owner")] == [counts(twin_of(compiled), None)] * 2


def test_samples_share_with_each_other_and_with_no_other_request(compiled):
    """Greedy samples write one text, and the third starts when the first two have written it."""
    engine, params = twin_of(compiled), dataclasses.replace(PARAMS, n=3, temperature=0, frequency_penalty=2)
    drafts, num_cached = first = counts(engine, None, params=params)
    assert (drafts[0][0] > 15, drafts[2][0], num_cached) == (True, 6, 2 * 16)
    assert counts(engine, None, params=params) == first


@pytest.mark.parametrize("cache_salt", ["", 7, b"a", ["a"]])
def test_what_is_no_salt_is_refused(compiled, cache_salt):
    with pytest.raises(ValueError, match="cache_salt must be a non-empty string"):
        compiled.add_request(0, PROMPT, cache_salt=cache_salt)
    assert not compiled.has_unfinished_requests()
