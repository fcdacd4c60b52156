"""`token_logprobs`, which a trainer scores its rollouts with."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests import oracle
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, processed_logits, sample, token_logprobs

SHAPE, VOCAB = (2, 6), 301
LIBRARIES = ["jax", "torch"]


def random_case(has_masks):
    """With banned tokens, padding whose logits are NaN, a token outside its mask and a row with no mask."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (*SHAPE, VOCAB)).astype(ml_dtypes.bfloat16).astype(np.float32)
    masks = np.sort(np.argsort(rng.random(logits.shape))[..., :7]).astype(np.int32)
    masks[0, :, 3:], masks[0, 0, 0], masks[1, 5, 6] = -1, 0, VOCAB - 1
    token_ids, temperature = masks[..., 0].copy(), np.array([[0.7], [0]], np.float32)
    np.put_along_axis(logits, masks[..., 1:2], -np.inf, axis=-1)
    token_ids[1, 1], logits[1, 1], masks[1, 2, 0], masks[0, 3] = -1, np.nan, -1, -1
    return logits, token_ids, temperature, masks if has_masks else None, rng.normal(size=SHAPE).astype("f")


def expected_results(logits, token_ids, temperature, masks, weights):
    values, gradient, by_temperature = np.zeros(SHAPE), np.zeros(logits.shape), np.zeros(temperature.shape)
    for index in map(tuple, np.argwhere(token_ids >= 0)):
        ids, divisor = np.arange(VOCAB), float(temperature[index[0], 0]) or 1
        is_kept = True if masks is None or masks[index].max() < 0 else np.isin(ids, masks[index])
        row = np.where(is_kept, logits[index].astype(float), -np.inf)
        values[index] = (logprobs := oracle.log_softmax(row / divisor))[token_ids[index]]
        if values[index] > -np.inf:
            gradient[index] = weights[index] * ((ids == token_ids[index]) - np.exp(logprobs)) / divisor
            by_temperature[index[0]] -= gradient[index] @ np.where(row > -np.inf, row, 0) / divisor
    return values, gradient, np.where(temperature > 0, by_temperature, 0)


def results_in_jax(logits, token_ids, temperature, masks, weights):
    values, pull_back = jax.vjp(lambda x, t: token_logprobs(x, token_ids, t, masks), logits, temperature)
    return values, *pull_back(weights)


def results_in_torch(logits, token_ids, temperature, masks, weights, dtype):
    torch = pytest.importorskip("torch")
    wider = torch.tensor(np.pad(logits, ((0, 0), (0, 1), (0, 2)))).to(getattr(torch, dtype)).requires_grad_()
    temperature = torch.tensor(temperature, requires_grad=True)
    values = token_logprobs(wider[:, :-1, :-2], torch.tensor(token_ids).long(), temperature, masks)
    values.backward(torch.tensor(weights))
    assert (values.dtype, wider.grad.dtype) == (torch.float32, wider.dtype)
    return values.detach(), wider.grad[:, :-1, :-2].float(), temperature.grad


def assert_results(actual, expected, dtype="float32"):
    tolerances = 1e-6, 1e-5 if dtype == "float32" else 2**-8, 1e-5
    for ours, theirs, tolerance in zip(actual, expected, tolerances, strict=True):
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, rtol=tolerance, atol=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_masks", [False, True])
def test_values_and_gradients_in_jax(has_masks, dtype):
    logits, *others = random_case(has_masks)
    expected = expected_results(logits, *others)
    assert (expected[0] == -np.inf).sum() == has_masks
    with jax.numpy_rank_promotion("raise"):
        assert_results(jax.jit(results_in_jax)(jnp.asarray(logits, dtype), *others), expected, dtype)


def as_on_an_accelerator(*arguments, cpu, default):
    return default(*arguments)


def test_the_gradient_as_accelerators_compute_it(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_an_accelerator)
    case = random_case(has_masks=True)
    with jax.disable_jit():  # or the CPU's trace would be reused
        assert_results(results_in_jax(*case), expected_results(*case))


def test_many_rows_score_as_each_does_alone():
    rng = np.random.default_rng(1)
    logits = jnp.asarray(rng.normal(0, 3, (2, 67, 32_000)), jnp.bfloat16)  # no whole number of chunks
    token_ids, temperature = rng.integers(32_000, size=(2, 67)), rng.uniform(0.5, 2, (2, 67))
    expected = np.apply_along_axis(oracle.log_softmax, 2, np.asarray(logits, float) / temperature[..., None])
    actual = token_logprobs(logits, token_ids, temperature)
    np.testing.assert_allclose(
        actual[..., None], np.take_along_axis(expected, token_ids[..., None], 2), atol=1e-5
    )


@pytest.mark.parametrize("chunk_size", [1, 4 * VOCAB, 7 * VOCAB, 99 * VOCAB])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_masks", [False, True])
def test_values_and_gradients_in_torch(has_masks, dtype, chunk_size, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("tpu_spec.torch.scorer_autograd._CHUNK_SIZE", chunk_size)
    case = random_case(has_masks)
    assert_results(results_in_torch(*case, dtype), expected_results(*case), dtype)


@pytest.fixture(params=LIBRARIES)
def as_array(request):
    return jnp.asarray if request.param == "jax" else pytest.importorskip("torch").as_tensor


def test_one_row_needs_no_leading_axis_and_an_unknown_id_scores_nan(as_array):
    row = as_array(np.log([1, 2, 5], dtype=np.float32))
    assert float(token_logprobs(row, 1)) == pytest.approx(np.log(2 / 8))
    assert float(token_logprobs(row, 1, 0.5, [0, 1, -1])) == pytest.approx(np.log(4 / 5))
    assert np.isnan([token_logprobs(row, 3), token_logprobs(row, 1, 1, [0, 1, 3])]).all()


def test_masks_may_be_the_engines_lists(as_array):
    rows = as_array(np.log([[1, 2, 5]] * 3, dtype=np.float32))
    scores = token_logprobs(rows, [1, 1, 1], sampling_mask=[[1], [0, 1, 2], [0, 1]])
    np.testing.assert_allclose(scores, np.log([1, 2 / 8, 2 / 3]), atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"logits": np.zeros((2, 5), np.int32)},
        {"logits": np.zeros((3, 5), np.float32)},
        {"token_ids": [0.5, 1]},
        {"token_ids": [[0], [1, 2]]},
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": None},
        {"temperature": [1, 1, 1]},
        {"temperature": [[1], [1, 1]]},
        {"sampling_mask": np.ones((2, 5), bool)},
        {"sampling_mask": [0, 1]},
    ],
)
def test_a_bad_argument_is_named(as_array, change):
    arguments = {"logits": np.zeros((2, 5), np.float32), "token_ids": [0, 1]} | change
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        token_logprobs(**arguments | {"logits": as_array(arguments["logits"])})


@pytest.mark.parametrize("has_masks", [False, True])
def test_a_trainers_batch_needs_little_memory_beyond_its_logits_and_their_gradient(has_masks):
    logits, token_ids = jax.ShapeDtypeStruct((8, 512, 151_936), jnp.bfloat16), np.zeros((8, 512), np.int32)
    masks = jax.ShapeDtypeStruct((8, 512, 1024), jnp.int32) if has_masks else None
    loss = jax.value_and_grad(lambda x, ids, masks: token_logprobs(x, ids, 0.7, masks).mean())
    memory = jax.jit(loss).lower(logits, token_ids, masks).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * logits.size / 4


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [3, pytest.param(391, marks=pytest.mark.exhaustive)])  # 100,096 tokens
def test_a_trainer_scores_every_token_of_a_bfloat16_rollout(real_logits, rounds):
    best_ids = np.sort(np.argsort(-real_logits.astype(np.float32))[:, :512])  # top-k keeps no other
    rng, rollout = np.random.default_rng(2), np.tile(np.take_along_axis(real_logits, best_ids, 1), (4, 1))
    fields = {"temperature": 0.8, "top_k": 64, "top_p": 0.95, "logprobs": 0}
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(seed=i, **fields) for i in range(256)])
    same, num_lost = rollout.astype(np.float32), 0
    for position in range(rounds):
        out = sample(rollout, meta, position, logprobs_mode="processed", return_sampling_mask=True)
        trainer = same + rng.normal(0, 0.1, same.shape).astype(np.float32)  # about a step of bfloat16
        assert out.token_ids.min() >= 0
        assert np.isfinite(token_logprobs(trainer, out.token_ids, 0.8, out.sampling_mask)).all()
        scores = token_logprobs(same, out.token_ids, 0.8, out.sampling_mask)
        np.testing.assert_allclose(scores, out.logprobs.sampled, rtol=0, atol=1e-5)
        num_lost += np.isinf(np.asarray(processed_logits(trainer, meta))[np.arange(256), out.token_ids]).sum()
    assert num_lost > 0  # as a trainer that filters anew would find


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_sharded_vocabulary_is_not_gathered(library, tmp_path):
    pytest.importorskip(library)
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.sampler.sharded_scorer", library, str(tmp_path)]
    subprocess.run(command, env=environment, check=True, timeout=300)
