"""The calls work under the caller's JAX settings and transformations."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.sampler import harness
from tests.sampler.hard_rows import assert_same, random_call
from tests.tpu_lowering import lowered_for_tpu
from tpu_spec import SamplingParams, gather_drafts, processed_logits

SECOND_CALL = """
import jax, numpy as np
import tpu_spec

own = jax.jit(lambda x: x + 1)
logits, positions = np.zeros((8, 300), np.float32), np.zeros(8, np.int32)
own(logits)
meta = tpu_spec.TPUSupportedSamplingMetadata.from_params([tpu_spec.SamplingParams()], 8, 300)
tpu_spec.sample(logits, meta, positions)
with tpu_spec.recompile_guard():
    own(logits)
    tpu_spec.sample(logits, meta, positions)
"""


@pytest.mark.slow
def test_in_a_new_process_a_second_call_compiles_nothing():
    result = subprocess.run([sys.executable, "-c", SECOND_CALL], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "implementation"), [("sample", "pallas"), ("flat block", None)])
def test_x64_and_strict_ranks_change_no_result(kind, implementation):
    function, call = random_call(0, kind, 3, 300)
    expected = function(**call, implementation="reference")
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        actual = function(**call, implementation=implementation)
        call["meta"].advance(actual.token_ids).finished(actual.token_ids)
    assert jax.tree.map(lambda x: x.dtype, actual) == jax.tree.map(lambda x: x.dtype, expected)
    assert_same(actual, expected)


@pytest.mark.slow
def test_x64_and_strict_ranks_leave_the_tpu_kernels_in_32_bits():
    function, call = random_call(0, "block", 8, 9001)
    function = functools.partial(function, method=call.pop("method"))
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        assert "tpu_custom_call" in lowered_for_tpu(function, **call)


def test_x64_and_strict_ranks_change_no_history_and_no_drafts():
    def run():
        meta = harness.metadata([SamplingParams(presence_penalty=1, bad_words_token_ids=[[3, 4]], seed=0)])
        meta = meta.advance(jnp.asarray(np.tile([3, 5, 3], (harness.ROWS, 1))))
        steps = np.arange(5)
        drafts = gather_drafts(
            steps + 7, steps, steps, np.array([0, 2, 5]), np.zeros(2, int), num_speculative_tokens=2
        )
        return jax.tree.leaves((meta, drafts, processed_logits(np.ones((harness.ROWS, harness.VOCAB)), meta)))

    expected = run()
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        for ours, theirs in zip(run(), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("offset", [0.0, 4096.0])  # far from 0 the row's maximum is subtracted
def test_the_gradient_of_processed_logits_holds_the_kept_set_constant(offset):
    params = SamplingParams(temperature=0.5, top_k=3, repetition_penalty=2.0, logit_bias={0: 1.0}, seed=0)
    meta = harness.metadata([params], output_token_ids=[[1]])
    logits = np.tile(np.float32([1, 4, 1.5, *[0] * 9]) + offset * np.float32([1, 2, *[1] * 10]), (8, 1))

    def logprob(logits):
        return jax.nn.log_softmax(processed_logits(logits, meta))[0, 2]

    kept = np.exp(np.array([2, 2, 1.5]) / 0.5)
    expected = np.zeros_like(logits)
    expected[0, :3] = ([0, 0, 1] - kept / kept.sum()) * [1, 0.5, 1] / 0.5
    np.testing.assert_allclose(jax.grad(logprob)(logits), expected, atol=1e-6)
