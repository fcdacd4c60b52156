"""`test_sharded.py` runs these in a process with eight CPU devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from scripts.benchmarks import collectives
from tests.sampler import hard_rows, real_rows, test_fallback_counts
from tests.sampler.harness import bitmask, random_request
from tests.tpu_lowering import lowered_for_tpu
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify

# No shard starts on a word of a bitmask, and the last one ends in padding.
REQUESTS, DRAFTS, VOCAB, WIDTH = 16, 2, 1101, 1112
WHOLE_MESH = ("data", "model")


def make_mesh(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, WHOLE_MESH, axis_types=(kind, kind))


def placed(logits, mesh, vocab_axis="model"):
    rows = None if vocab_axis == WHOLE_MESH else "data"
    spec = PartitionSpec(rows, *[None] * (logits.ndim - 2), vocab_axis)
    return jax.device_put(logits, NamedSharding(mesh, spec))


def hard_logits(rng, *leading):
    """Smooth rows, rows of few values that tie across every shard, and rows that fail."""
    logits = rng.normal(0, 3, (*leading, WIDTH)).astype(np.float32)
    for row in logits.reshape(-1, WIDTH):
        kind = rng.integers(12)
        if kind < 5:
            row[:] = np.round(row / rng.choice([0.5, 4, 100]))  # -0.0 and 0.0 among them
        elif kind == 5:
            row[rng.random(WIDTH) < rng.choice([0.5, 0.998, 1])] = -np.inf
        elif kind == 6:
            row[rng.choice(VOCAB, 2)] = rng.choice([np.inf, np.nan, 1e30, -1e30])
    logits[..., VOCAB:] = np.resize([np.nan, np.inf, 99], WIDTH - VOCAB)
    return logits


def requests(rng):
    params = [random_request(rng, VOCAB) for _ in range(REQUESTS - 3)]
    # `min_tokens` yields in the first, and in the second must see that another shard has a token left.
    params += [
        SamplingParams(allowed_token_ids=allowed, stop_token_ids=[5], min_tokens=9, seed=1, logprobs=20)
        for allowed in ([5], [5, VOCAB - 1])
    ]
    prompts, outputs = (rng.integers(VOCAB, size=(len(params), 40)).tolist() for _ in range(2))
    for request, output in zip(params, outputs, strict=True):
        output[:] = output[: rng.integers(1, 40)] if not request.min_tokens else output[:1]
        if request.bad_words_token_ids:
            output += request.bad_words_token_ids[-1][:-1]
    return TPUSupportedSamplingMetadata.from_params(
        params, REQUESTS, VOCAB, prompt_token_ids=prompts, output_token_ids=outputs
    )


def grammars(rng, *leading):
    masks = [
        bitmask(rng.choice(VOCAB, 900) if rng.random() < 0.3 else None, VOCAB) for _ in np.ndindex(leading)
    ]
    return np.reshape(masks, (*leading, -1))


def assert_same(sharded, single):
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(sharded))
    for actual, expected in zip(jax.tree.leaves(sharded), jax.tree.leaves(single), strict=True):
        if expected.dtype == np.float32:
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("shape", "kind", "vocab_axis", "mode", "implementation"),
    [
        ((1, 8), AxisType.Auto, "model", "raw", None),
        ((2, 4), AxisType.Explicit, "model", "processed", None),
        ((8, 1), AxisType.Auto, "model", "raw", None),
        ((2, 4), AxisType.Auto, WHOLE_MESH, "raw", None),
        pytest.param((1, 8), AxisType.Auto, "model", "raw", "pallas", marks=pytest.mark.exhaustive),
        ((2, 4), AxisType.Auto, "model", "raw", "reference"),
        pytest.param((2, 4), AxisType.Explicit, "model", "processed", "pallas", marks=pytest.mark.exhaustive),
        pytest.param((8, 1), AxisType.Auto, "model", "raw", "pallas", marks=pytest.mark.exhaustive),
    ],
)
def test_sample(shape, kind, vocab_axis, mode, implementation):
    mesh = make_mesh(shape, kind)
    for seed in range(25):
        rng = np.random.default_rng(seed)
        logits, positions = hard_logits(rng, REQUESTS), rng.integers(99, size=REQUESTS)
        run = functools.partial(
            sample,
            meta=requests(rng),
            positions=positions,
            grammar_bitmask=grammars(rng, REQUESTS),
            logprobs_mode=mode,
        )
        assert_same(
            run(
                placed(logits, mesh, vocab_axis),
                mesh=mesh,
                vocab_axis=vocab_axis,
                implementation=implementation,
            ),
            run(logits, implementation="reference"),
        )


@pytest.mark.parametrize(
    ("shape", "method", "is_flat", "implementation"),
    [
        ((2, 4), "block", False, None),
        ((2, 4), "coupled", True, None),
        pytest.param((2, 4), "rejection", False, "pallas", marks=pytest.mark.exhaustive),
        pytest.param((1, 8), "block", False, "pallas", marks=pytest.mark.exhaustive),
        pytest.param((1, 8), "coupled", True, "pallas", marks=pytest.mark.exhaustive),
    ],
)
def test_verify(shape, method, is_flat, implementation):
    mesh, num_accepted = make_mesh(shape), 0
    for seed in range(15):
        rng = np.random.default_rng(seed)
        leading = (REQUESTS * (DRAFTS + 1),) if is_flat else (REQUESTS, DRAFTS + 1)
        logits = (3 * hard_logits(rng, *leading)).astype(jnp.bfloat16)
        cu_num_logits = np.cumsum([0, *(rng.integers(1, 4, REQUESTS) if is_flat else [3] * REQUESTS)])
        drafter = logits.reshape(-1, WIDTH)[cu_num_logits[:-1, None] + np.arange(DRAFTS)].astype(np.float32)
        drafter += rng.normal(size=drafter.shape).astype(np.float32)
        run = functools.partial(
            verify,
            draft_token_ids=drafter[..., :VOCAB].argmax(axis=2),
            meta=requests(rng),
            positions=rng.integers(99, size=REQUESTS),
            method=method,
            grammar_bitmask=grammars(rng, *leading),
            cu_num_logits=cu_num_logits if is_flat else None,
            max_chunk_bytes=1 << 20,
            stream=np.arange(REQUESTS),
        )
        single = run(logits, draft_logits=drafter, implementation="reference")
        sharded = run(
            placed(logits, mesh),
            draft_logits=placed(drafter, mesh),
            mesh=mesh,
            vocab_axis="model",
            implementation=implementation,
        )
        assert_same(sharded, single)
        num_accepted += int((single.num_sampled > 1).sum())
    assert num_accepted > 30


def slow_variant(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("shape", "num_requests", "kind", "mode", "implementation"),
    [
        ((1, 8), 11, "sample", "processed", "xla"),
        ((2, 4), 6, "flat coupled", "raw", "xla"),
        ((2, 4), 5, "flat rejection", "raw", "reference"),
        slow_variant((2, 4), 6, "block", "processed", "xla"),
        *(
            slow_variant(shape, 6, kind, mode, "pallas")
            for shape in ((1, 8), (2, 4))
            for kind, mode in (("flat coupled", "raw"), ("flat rejection", "processed"), ("block", "raw"))
        ),
    ],
)
def test_a_batch_that_the_chips_do_not_divide(shape, num_requests, kind, mode, implementation):
    on_mesh = {"mesh": make_mesh(shape), "vocab_axis": "model", "implementation": implementation}
    for seed in range(6):
        function, call = hard_rows.random_call(seed, kind, num_requests, 4501, is_usual=seed % 3 == 2)
        if kind.startswith("flat") and seed % 2:  # the last request claims too many rows
            call["cu_num_logits"][-1] += 5
        run = functools.partial(function, **call, logprobs_mode=mode)
        # The reference's callback would wait for a thread that the collectives hold.
        sharded = jax.block_until_ready(run(**on_mesh))
        hard_rows.assert_same(sharded, run(implementation="reference"))


@pytest.mark.parametrize(
    ("kind", "mode", "implementation"),
    [
        ("flat coupled", "processed_logprobs", "xla"),
        slow_variant("sample", "raw_logits", "xla"),
        slow_variant("block", "processed_logits", "xla"),
        slow_variant("flat rejection", "raw", "xla"),
        slow_variant("flat coupled", "processed_logprobs", "pallas"),
        slow_variant("block", "raw", "pallas"),
    ],
)
def test_masks_and_logprobs_on_two_chips_gather_no_logits(kind, mode, implementation):
    mesh, vocab_size = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices()[:2]), 4501
    compiled = None
    for seed in range(6):
        function, call = hard_rows.random_call(
            seed, kind, 6, vocab_size, is_usual=seed % 3 == 2, has_ids=True
        )
        static = {"method": call.pop("method")} if "method" in call else {}
        run = functools.partial(function, **static, logprobs_mode=mode, return_sampling_mask=True)
        expected = jax.device_get(run(**call, implementation="reference"))
        for name in call.keys() & {"logits", "target_logits", "draft_logits"}:
            by_column = PartitionSpec(*[None] * (call[name].ndim - 1), "model")
            call[name] = jax.device_put(call[name], NamedSharding(mesh, by_column))
        on_mesh = functools.partial(run, mesh=mesh, vocab_axis="model", implementation=implementation)
        compiled = compiled or jax.jit(on_mesh).lower(**call).compile()
        hard_rows.assert_same(jax.device_get(compiled(**call)), expected)
    # Only the results are gathered, as one table of integers.
    (gathered,) = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather", compiled.as_text())
    assert gathered[0] == "s32"
    assert math.prod(map(int, gathered[1].split(","))) < expected.token_ids.size * vocab_size / 2


@pytest.mark.parametrize(("batch", "rows_per_chip"), [(128, 16), (100, 13), (3, 1)])
def test_each_chip_receives_only_its_share_of_the_rows(batch, rows_per_chip):
    logits, results = collectives.collectives(make_mesh((1, 8)), batch)
    assert logits == rows_per_chip * collectives.VOCAB * 2
    assert results < logits / 100


@pytest.mark.parametrize("implementation", ["xla", slow_variant("pallas")])
def test_the_chips_share_out_a_drafters_rows(implementation):
    for seed in range(6):
        function, call = hard_rows.random_call(seed, "draft", REQUESTS, 4501)
        on_mesh = function(**call, mesh=make_mesh((2, 4)), implementation=implementation)
        hard_rows.assert_same(jax.block_until_ready(on_mesh), function(**call, implementation="reference"))


@pytest.mark.exhaustive
def test_fallback_rows_are_counted():
    found = test_fallback_counts.counts(mesh=make_mesh((2, 4)), vocab_axis="model", implementation="pallas")
    assert found == test_fallback_counts.WITH_FALLBACKS


@pytest.mark.parametrize(
    ("num_drafts", "mode"),
    [(0, "raw"), slow_variant(0, "processed"), slow_variant(4, "raw"), slow_variant(4, "processed")],
)
def test_the_tpu_kernel_finishes_every_real_row(real_logits, num_drafts, mode):
    real_rows.assert_all_stay_in_the_kernel(
        real_logits, num_drafts, mode, mesh=make_mesh((1, 8)), vocab_axis="model"
    )


def test_a_tpu_runs_its_kernel_on_a_split_vocabulary():
    mesh, rng = make_mesh((1, 8)), np.random.default_rng(0)
    run = functools.partial(sample, mesh=mesh, vocab_axis="model")
    arguments = placed(hard_logits(rng, REQUESTS), mesh), requests(rng), np.arange(REQUESTS)
    assert "tpu_custom_call" in lowered_for_tpu(run, *arguments)


def test_verify_without_drafts():
    mesh, rng = make_mesh((2, 4)), np.random.default_rng(0)
    logits, meta, positions = hard_logits(rng, REQUESTS, 1), requests(rng), np.arange(REQUESTS)
    no_drafts = np.zeros((REQUESTS, 0), np.int32)
    sharded = verify(placed(logits, mesh), no_drafts, meta, positions, mesh=mesh, vocab_axis="model")
    assert_same(sharded, verify(logits, no_drafts, meta, positions))


@pytest.mark.parametrize(
    ("spec", "is_traced"), [(PartitionSpec("data", "model"), False), (PartitionSpec(), True)]
)
def test_arrays_on_several_chips_need_no_mesh(spec, is_traced):
    mesh, rng = make_mesh((2, 4)), np.random.default_rng(0)
    logits, meta, positions = hard_logits(rng, REQUESTS), requests(rng), np.arange(REQUESTS)
    on_mesh = jax.device_put(logits, NamedSharding(mesh, spec))
    run = functools.partial(sample, meta=meta, positions=positions)
    assert_same((jax.jit(run) if is_traced else run)(on_mesh), run(logits, implementation="reference"))
    # Lowering refuses a Mosaic kernel that is not inside a `shard_map`.
    assert "tpu_custom_call" in lowered_for_tpu(run, on_mesh)


@pytest.mark.parametrize("axes", [WHOLE_MESH, ("data",)])
def test_inside_the_callers_own_shard_map(axes):
    mesh, rng = make_mesh((2, 4)), np.random.default_rng(0)
    arrays = hard_logits(rng, REQUESTS), requests(rng), np.arange(REQUESTS), grammars(rng, REQUESTS)

    def run(logits, meta, positions, grammar, implementation=None):
        return sample(logits, meta, positions, grammar_bitmask=grammar, implementation=implementation)

    rows = PartitionSpec(axes)
    mapped = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows, axis_names=set(axes)))
    on_mesh = jax.device_put(arrays, NamedSharding(mesh, rows))
    assert_same(jax.device_put(jax.device_get(mapped(*on_mesh))), run(*arrays, "reference"))
    assert "tpu_custom_call" in lowered_for_tpu(mapped, *on_mesh)
