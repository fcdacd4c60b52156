"""What a loop of the caller's own needs of the metadata."""

import jax
import numpy as np
import pytest

from tests.sampler import harness
from tpu_spec import SamplingParams, recompile_guard, sample, verify
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.torch import tensors


@pytest.fixture(params=[None, "cpu", "xla"])
def device(request):
    if request.param:
        pytest.importorskip("torch_xla" if request.param == "xla" else "torch")
    return request.param


def test_a_replaced_row_is_that_of_a_new_batch_and_the_others_keep_their_history(device):
    rng = np.random.default_rng(0)
    params = [harness.random_request(rng, harness.VOCAB) for _ in range(4)]
    prompts, outputs = [[1]] * 4, [[] for _ in params]

    def fresh(device=None):
        lists = {"prompt_token_ids": prompts[: len(params)], "output_token_ids": outputs[: len(params)]}
        return Metadata.from_params(params, 4, harness.VOCAB, eos_token_ids=[0], device=device, **lists)

    def assert_fresh(meta):
        for ours, theirs in zip(jax.tree.leaves(meta), jax.tree.leaves(fresh()), strict=True):
            np.testing.assert_array_equal(tensors.to_numpy(ours), theirs)
        np.testing.assert_array_equal(tensors.to_numpy(meta.temperature), fresh().temperature)
        assert (meta.all_greedy, meta.no_penalties) == (fresh().all_greedy, fresh().no_penalties)

    first = meta = fresh(device)
    meta.advance([1] * 4).replace_row(0, None)
    first_temperature = first.temperature.tolist()
    for token, row in enumerate([2, 0, 3, 2], start=5):
        with recompile_guard():
            meta, outputs = meta.advance([token] * 4), [[*output, token] for output in outputs]
            params[row], prompts[row], outputs[row] = harness.random_request(rng, harness.VOCAB), [token], [3]
            options = {"eos_token_ids": [0], "prompt_token_ids": [token], "output_token_ids": [3]}
            meta = meta.replace_row(row, params[row], **options)
        assert_fresh(meta)
    params.pop()
    assert_fresh(meta.replace_row(3, None))
    assert first.temperature.tolist() == first_temperature


def assert_positions_follow_the_history(device):
    """Left out, they give the tokens of the positions that `Engine` passes. The logits are all equal."""
    params, prompts = [SamplingParams(seed=seed) for seed in range(2)], [[1, 2, 3], [4]]
    history = {"prompt_token_ids": prompts, "output_token_ids": [[], [5]]}
    meta, on_host = (harness.metadata(params, **history, device=place) for place in (device, None))
    zeros = np.zeros((harness.ROWS, 2, harness.WIDTH), np.float32)
    logits = zeros if device is None else tensors.from_numpy(zeros, device)

    def expected(*positions):
        positions = harness.padded(positions, 0)
        return sample(zeros[:, 0], on_host, positions, implementation="reference").token_ids.tolist()

    first = sample(logits[:, 0], meta).token_ids
    assert first.tolist() == expected(3, 2)
    meta = meta.advance(first)
    emitted = verify(logits, np.array([expected(4, 3)[:1], *[[-1]] * 7]), meta).token_ids
    assert emitted[:2].tolist() == [[expected(4)[0], expected(5)[0]], [expected(0, 3)[1], -1]]
    meta = meta.advance(emitted)
    assert meta.positions[:2].tolist() == [6, 4]
    for position in (9, np.int64(10), meta.positions[0]):
        assert sample(logits[:, 0], meta, position).token_ids.tolist() == expected(*[int(position)] * 2)


@pytest.mark.slow
def test_positions_follow_the_history_or_are_one_integer(device):
    assert_positions_follow_the_history(device)


def test_finished_rows_are_those_that_stopped_ran_out_or_are_padding(device):
    params = [
        SamplingParams(max_tokens=2),
        SamplingParams(stop_token_ids=[7]),
        SamplingParams(ignore_eos=True),
    ]
    meta = Metadata.from_params([*params, SamplingParams()], 5, 10, eos_token_ids=[0], device=device)
    steps = [
        ([1, 1, 0, -1, 1], [0, 0, 0, 0, 1]),
        ([[1, -1], [1, 7], [0, 7], [0, -1], [1, 1]], [1, 1, 0, 1, 1]),
    ]
    for tokens, expected in steps:
        meta = meta.advance(tokens)
        assert meta.finished(tokens).tolist() == expected
    with pytest.raises(ValueError, match=r"token_ids\.shape"):
        meta.finished([1, 2])


@pytest.mark.parametrize(
    ("row", "params", "named"),
    [
        (8, None, "row"),
        (-1, None, "row"),
        (0, SamplingParams(logit_bias={10: 1}), "logit_bias"),
        (0, SamplingParams(n=2), "n=2"),
        (0, SamplingParams(prompt_logprobs=0), "prompt_logprobs=0"),
    ],
)
def test_a_row_that_cannot_be_replaced_is_named(row, params, named):
    with pytest.raises(ValueError, match=named):
        Metadata.from_params([], 8, 10).replace_row(row, params)
