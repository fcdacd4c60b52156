"""What the TPU kernel does on its shortlist equals what XLA does on whole rows.

A fallback row is finished by that same XLA code. So these tests call the kernel's own
entry, and also check that it settles the rows that it is meant for.
"""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests.sampler import harness
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, verify
from tpu_spec.backends import pallas, xla
from tpu_spec.backends.batch import Batch
from tpu_spec.call import Call, Options
from tpu_spec.metadata.sampling_metadata import settings_of

pytestmark = pytest.mark.slow

VOCAB, REQUESTS, DRAFTS = 9001, 24, 2
ROWS = REQUESTS * (DRAFTS + 1)
USUAL_FILTERS = [
    {"top_k": 5},
    {"top_k": 50},
    {"top_k": 0, "top_p": 0.8, "temperature": 0.5},
    {"top_k": 1000, "top_p": 0.9, "temperature": 0.5},
    {"top_k": 0, "top_p": 1, "min_p": 0.02, "temperature": 1},
]


@functools.partial(jax.jit, static_argnames=("method", "in_kernel"))
def draw(logits, drafts, draft_logits, meta, grammar, method, in_kernel):
    call = Call(logits, meta, jnp.zeros(REQUESTS, jnp.int32), grammar, None, drafts, draft_logits)
    # This budget has the drafter's logits transposed in two pieces, which overlap.
    options = Options(vocab_size=VOCAB, max_chunk_bytes=2_400_000, method=method)
    batch = Batch.of(call, options)
    return pallas._launch(batch, options, True) if in_kernel else xla.BACKEND.draw_rows(batch, options)


def power_law_logits(rng):
    ranked = 20 - rng.uniform(1, 3, (REQUESTS, 1, 1)) * np.log(np.arange(1, VOCAB + 1))
    # A request's positions favour the same tokens, so its drafts and its history matter at each.
    return rng.permuted(ranked, axis=2) + rng.normal(0, 0.7, (REQUESTS, DRAFTS + 1, VOCAB))


def random_batch(rng, logits, method, *, is_usual):
    """A usual request keeps few tokens, and penalties that lower. The others have anything."""
    params, prompts, outputs = [], [], []
    for row in logits[:, 0]:
        ranked = np.argsort(-row)

        def ids(count, ranked=ranked):
            return [*rng.choice(ranked[:30], count // 8 + 1), *rng.choice(ranked, count)]

        prompts.append(ids(100))
        outputs.append(ids(rng.choice([0, 20, 200])))
        extras = {
            "repetition_penalty": rng.uniform(1 if is_usual else 0.8, 2),
            "frequency_penalty": rng.uniform(0 if is_usual else -0.5, 2),
            "presence_penalty": rng.uniform(0, 2),
            "logit_bias": {token: rng.choice([-np.inf, -3, 1, 5, 25]) for token in ids(rng.choice([1, 6]))},
            "logprobs": rng.integers(0, 21),
        }
        if not is_usual:
            extras["logit_bias"] |= {token: rng.normal(0, 2) for token in ids(rng.choice([8, 150]))}
        has_masks = rng.random() < 0.5
        if is_usual and (has_masks or method == "block"):
            del extras["logprobs"]
        if has_masks:
            extras |= {"allowed_token_ids": ids(3000 if is_usual else rng.choice([1, 3000]))}
            extras |= {"min_tokens": len(outputs[-1]) + rng.integers(4), "stop_token_ids": ranked[:30]}
            # The longer words end at drafted positions, since drafts are among the best tokens.
            extras["bad_words_token_ids"] = [
                [ranked[2]],
                *rng.choice(ranked[:6], (12, 2)),
                *rng.choice(ranked[:4], (8, 3)),
            ]
        fields = harness.random_filters(rng, VOCAB)
        if is_usual:
            fields |= USUAL_FILTERS[rng.integers(len(USUAL_FILTERS))]
        params.append(SamplingParams(**fields, **{k: v for k, v in extras.items() if rng.random() < 0.5}))
    history = {"prompt_token_ids": prompts, "output_token_ids": outputs}
    return TPUSupportedSamplingMetadata.from_params(params, REQUESTS, VOCAB, **history)


def compare(rng, method, *, is_usual):
    """Returns which requests the kernel settled, having checked those."""
    logits = power_law_logits(rng)
    meta = random_batch(rng, logits, method, is_usual=is_usual)
    drafter = logits[:, :-1] + rng.normal(0, 0.5, (REQUESTS, DRAFTS, VOCAB))
    drafts = np.argmax(drafter + rng.gumbel(size=drafter.shape), axis=2)
    grammar = np.full((REQUESTS, DRAFTS + 1, -(-VOCAB // 32)), -1, np.int32)
    is_free = np.asarray(settings_of(meta).num_logprobs < 0) | (not is_usual)
    has_grammar = is_free[:, None] & (rng.random((REQUESTS, DRAFTS + 1)) < 0.3)
    grammar[has_grammar] = rng.integers(-(2**31), 2**31, grammar[has_grammar].shape)
    if not is_usual:
        logits[0, 1, 77], logits[1, 0, 9000], logits[2, :, 5] = np.nan, np.inf, 0
        logits[3], logits[4, :, ::128] = (
            np.round(logits[3]),
            logits[4, :, ::128] + 18,
        )  # ties, and a full lane
        drafter[5, 0, 8], drafter[6, 0, drafts[6, 0]], drafts[7, 1], drafts[8] = np.nan, -np.inf, -1, -1
    logits, drafter = (x.astype(ml_dtypes.bfloat16) for x in (logits, drafter))
    arguments = (logits, drafts.astype(np.int32), drafter, meta, grammar, method)
    (*expected, _), (*actual, is_fallback) = jax.device_get([draw(*arguments, x) for x in (False, True)])

    leads_on = drafts >= 0  # the rows after a missing draft stand for no position
    if method == "rejection":  # the kernel passes over the rows after a draft that fell
        leads_on &= expected[0].reshape(REQUESTS, -1)[:, :-1] == drafts
    is_reached = np.pad(np.cumprod(leads_on, axis=1), ((0, 0), (1, 0)), constant_values=1).reshape(-1) > 0
    is_checked = (is_fallback == 0) & is_reached
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if ours.dtype == np.int32:
            np.testing.assert_array_equal(ours[is_checked], theirs[is_checked])
        else:
            np.testing.assert_allclose(ours[is_checked], theirs[is_checked], atol=2e-5)
    return ~is_fallback.reshape(REQUESTS, -1).any(axis=1)


@pytest.mark.parametrize("method", ["rejection", pytest.param("block", marks=pytest.mark.exhaustive)])
def test_the_kernel_settles_usual_requests_and_is_never_wrong(method):
    rng = np.random.default_rng(0)
    assert np.mean([compare(rng, method, is_usual=True) for _ in range(20)]) > 0.9
    assert 0.1 < np.mean([compare(rng, method, is_usual=False) for _ in range(20)]) < 0.85


def test_flat_rows_get_their_own_requests_extras():
    rng = np.random.default_rng(1)
    for is_usual in [True, False] * 5:
        logits = power_law_logits(rng)
        meta = random_batch(rng, logits, "coupled", is_usual=is_usual)
        lengths = rng.integers(0, DRAFTS + 2, REQUESTS)
        is_there = np.arange(DRAFTS + 1) < lengths[:, None]
        flat = np.resize(logits[is_there], (ROWS, VOCAB)).astype(ml_dtypes.bfloat16)
        arguments = flat, logits[:, :-1].argmax(axis=2), meta, np.zeros(REQUESTS, int)
        actual, expected = (
            verify(*arguments, cu_num_logits=np.cumsum([0, *lengths]), implementation=name)
            for name in ("pallas", "xla")
        )
        assert expected.num_sampled.max() > 1
        for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=0)
