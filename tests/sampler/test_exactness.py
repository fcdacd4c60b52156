"""Every back end draws the reference's tokens, and those follow the exact distribution."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests import oracle
from tests.sampler import harness
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, processed_logits, sample

FAST_BACK_ENDS = pytest.mark.parametrize("implementation", ["xla", "pallas", "triton"], indirect=True)


def draw(logits, params, implementation, *, position=0, vocab_size=None):
    meta = TPUSupportedSamplingMetadata.from_params(params, len(logits), vocab_size)
    out = sample(logits, meta, np.full(len(logits), position), implementation=implementation)
    return np.asarray(out.token_ids)


@pytest.mark.slow
@FAST_BACK_ENDS
def test_real_logits_give_the_references_tokens(bulk_implementation, real_logits):
    rng, num_draws, num_equal = np.random.default_rng(0), 0, 0
    for _ in range(3):
        params = [SamplingParams(**harness.random_filters(rng, 49152)) for _ in real_logits]
        kept = np.array(
            [oracle.probabilities(*case, slack=1e-6) > 0 for case in zip(real_logits, params, strict=True)]
        )
        for position in range(11):
            drawn = draw(real_logits, params, bulk_implementation, position=position)
            assert kept[np.arange(64), drawn].all()
            num_equal += (drawn == draw(real_logits, params, "reference", position=position)).sum()
            num_draws += len(drawn)
    assert num_equal >= 0.999 * num_draws


def hard_rows(rng, vocab_size):
    """Rows that defeat one shortcut or another."""
    ids, normal = np.arange(vocab_size), rng.normal(size=vocab_size)
    return np.stack(
        [
            3 * normal,
            0.01 * normal - 7,  # flat, with many ties in 16 bits
            np.zeros(vocab_size),
            np.where(ids % 128 == 5, 9 + normal, normal),  # the best all share a lane
            -ids / 40,  # or the first few groups, with a best logit of exactly 0
            ids / 40 - 300,  # or the last, partial one
            np.where(rng.random(vocab_size) < 0.002, normal, -np.inf),  # fewer tokens than k
            np.round(normal),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "vocab_size"), [(np.float32, 8192), (ml_dtypes.bfloat16, 50257), (np.float16, 4099)]
)
@FAST_BACK_ENDS
def test_hard_rows_give_the_references_tokens(implementation, dtype, vocab_size):
    rng = np.random.default_rng(1)
    is_slow = implementation == "triton" and jax.default_backend() != "gpu"
    for _ in range(2 if is_slow else 25):
        logits = np.pad(hard_rows(rng, vocab_size), ((0, 3), (0, 5)), constant_values=99).astype(dtype)
        params = [SamplingParams(**harness.random_filters(rng, vocab_size)) for _ in range(8)]
        expected = draw(logits, params, "reference", vocab_size=vocab_size)
        assert draw(logits, params, implementation, vocab_size=vocab_size).tolist() == expected.tolist()
        # A request for logprobs sends its neighbours through the float32 path, which must change nothing.
        params.append(SamplingParams(temperature=0, logprobs=0))
        assert draw(logits, params, implementation, vocab_size=vocab_size).tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("where", [0, 4095, 4096, 50256])
def test_a_non_finite_logit_is_found_anywhere(implementation, where):
    logits = np.random.default_rng(2).normal(size=(11, 50262)).astype(ml_dtypes.bfloat16)
    logits[:3, where], logits[3:6, where] = np.nan, np.inf
    params = [harness.GREEDY, SamplingParams(top_k=50), SamplingParams(top_p=0.9)] * 2
    assert draw(logits, params, implementation, vocab_size=50257)[:6].tolist() == [-1] * 3 + [where] * 3


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}, {"temperature": 1.3, "top_p": 0.8, "min_p": 0.02}],
)
def test_draws_pass_a_chi_square_test(bulk_implementation, fields):
    # 600 ids put several tokens in each noise group, and halves make ties at the cut-offs.
    row = np.round(np.random.default_rng(3).normal(0, 4, 600)).astype(np.float32) / 2
    params = [SamplingParams(**fields, seed=seed) for seed in range(512)]
    logits = jnp.tile(row, (512, 1))
    drawn = np.concatenate([draw(logits, params, bulk_implementation, position=p) for p in range(30)])
    counts = np.bincount(drawn, minlength=len(row))
    assert oracle.chi_square_p(counts, oracle.probabilities(row, params[0])) > 1e-3
    # The test has the power to see a temperature that is off by a tenth.
    planted = dataclasses.replace(params[0], temperature=params[0].temperature * 1.1)
    assert oracle.chi_square_p(counts, oracle.probabilities(row, planted)) < 1e-6


def test_seeds_differ_in_all_their_bits_and_repeat():
    seeds = [-7, 7, 2**32 + 7, 2**63 - 1, 2**63 + 7]
    logits = np.zeros((5, 100), np.float32)

    def sequences():
        params = [SamplingParams(seed=seed) for seed in seeds]
        return [*map(tuple, np.transpose([draw(logits, params, None, position=p) for p in range(64)]))]

    assert len(set(sequences())) == len(seeds)
    assert sequences() == sequences()


def test_streams_are_independent_and_may_differ_by_row():
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(seed=s) for s in range(512)], 512)
    logits, positions = np.zeros((512, 600), np.float32), np.zeros(512, np.int32)
    first, second = (
        np.asarray(sample(logits, meta, positions, stream=s, implementation="xla").token_ids) for s in (0, 1)
    )
    assert (first == second).sum() < 6
    mixed = sample(logits, meta, positions, stream=np.arange(512) % 2, implementation="xla").token_ids
    np.testing.assert_array_equal(mixed, np.where(np.arange(512) % 2, second, first))


@pytest.mark.parametrize("name", ["xla", "pallas"])
def test_the_fast_back_ends_do_not_sort(name):
    meta = harness.metadata([SamplingParams()])
    program = str(
        jax.make_jaxpr(lambda x: sample(x, meta, np.zeros(8, int), implementation=name))(
            np.zeros((8, 16), "f4")
        )
    )
    assert " while[" in program
    assert not [primitive for primitive in (" sort[", " top_k[", " approx_top_k[") if primitive in program]


@pytest.mark.slow
def test_processed_logits_keep_the_exact_set_on_real_logits(real_logits):
    rng = np.random.default_rng(4)
    params = [SamplingParams(**harness.random_filters(rng, 49152)) for _ in real_logits]
    processed = processed_logits(real_logits, TPUSupportedSamplingMetadata.from_params(params, 64, 49152))
    for row, request, actual in zip(real_logits, params, np.asarray(processed), strict=True):
        assert not (actual > -np.inf)[oracle.probabilities(row, request, slack=1e-6) == 0].any()
        assert (actual > -np.inf)[oracle.probabilities(row, request, slack=-1e-6) > 0].all()
