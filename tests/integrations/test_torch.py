"""torch tensors in and out, on the CPU and, where it is installed, under torch_xla."""

import importlib.util
import inspect
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest

import tpu_spec
from tests.integrations import drafting
from tests.integrations.own_process import run_tests
from tests.sampler import harness
from tests.sampler.harness import DRAFTS, GREEDY, ROWS, VOCAB, WIDTH
from tests.sampler.test_metadata import input_batch
from tpu_spec import SamplingParams, gather_drafts, processed_logits, sample, verify
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.torch import tensors

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

MASKS = np.stack([harness.bitmask(range(row % 3, VOCAB)) for row in range(ROWS)])


def in_jax(arrays):
    """Commits arrays to the CPU, as DLPack does, so that both sides of a comparison share one compile."""
    return jax.device_put(arrays, jax.local_devices(backend="cpu")[0])


@pytest.fixture(params=["cpu", "xla"])
def device(request):
    if request.param == "cpu":
        return torch.device("cpu")
    return pytest.importorskip("torch_xla").device()


def assert_same(result, expected, device):
    """`result` is `expected`, with tensors on the device in place of JAX arrays."""
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    assert {tensor.device for tensor in jax.tree.leaves(result)} == {device}
    if device.type == "xla":
        pytest.importorskip("torch_xla").sync()  # or each tensor is a compile of its own
    for tensor, array in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-5, atol=1e-5, strict=True)


def requests(seed, count=6):
    rng = np.random.default_rng(seed)
    return [harness.random_request(rng, VOCAB) for _ in range(count)]


def random_logits(*leading):
    return np.random.default_rng(0).normal(size=(*leading, WIDTH)).astype(ml_dtypes.bfloat16)


def test_sample_and_advance_give_what_they_give_in_jax(device):
    logits, positions = random_logits(ROWS), np.arange(ROWS)
    # A model's logits need a gradient and are a slice, and its positions are int64.
    wide = torch.tensor(np.stack([logits, logits], axis=1).astype(np.float32), requires_grad=True)
    wide = wide.bfloat16().to(device)
    expected_meta, meta = (harness.metadata(requests(1), device=place) for place in (None, device))
    for stream in (0, 1, 2**32 - 1):
        options = {"grammar_bitmask": MASKS, "stream": np.full(ROWS, stream).astype(np.int32)}
        expected = sample(*in_jax((logits, expected_meta, positions)), **in_jax(options))
        out = sample(
            wide[:, 1], meta, torch.tensor(positions).to(device), grammar_bitmask=MASKS, stream=stream
        )
        expected_meta, meta = expected_meta.advance(expected.token_ids), meta.advance(out.token_ids)
        assert_same((out, meta), (expected, expected_meta), device)
    assert_same(
        processed_logits(wide[:, 0], meta), processed_logits(*in_jax((logits, expected_meta))), device
    )


def assert_fallbacks_are_counted(device):
    logits, positions, meta = random_logits(ROWS), np.arange(ROWS), harness.metadata(requests(1))
    expected = sample(logits, meta, positions, implementation="reference", count_fallbacks=True)
    counted = sample(tensors.from_numpy(logits, device), meta, positions, count_fallbacks=True)
    assert_same(counted, expected, device)


def test_the_count_of_fallbacks_is_a_tensor_too(device):
    assert_fallbacks_are_counted(device)


def test_flat_rows_are_gathered_and_verified_as_in_jax(device):
    rng = np.random.default_rng(2)
    cu_num_logits = np.cumsum([0, 4, 1, 3, 4, 2, 4, 0, 0])
    flat = (rng.integers(0, VOCAB, 20), np.arange(20) + 5, np.arange(20), cu_num_logits, [0, 99] + [0] * 6)
    logits, draft_logits = random_logits(20), random_logits(ROWS, DRAFTS)

    def run(place, others):
        drafts = gather_drafts(place(flat[0]), *flat[1:], num_speculative_tokens=DRAFTS)
        return drafts, verify(
            place(logits),
            drafts.draft_token_ids,
            others(harness.metadata(requests(2))),
            drafts.positions,
            draft_logits=place(draft_logits),
            method="rejection",
            cu_num_logits=others(cu_num_logits),
            in_prefill=drafts.in_prefill,
            return_sampling_mask=True,
        )

    # JAX metadata and NumPy arrays are taken along to the tensors' device.
    result = run(lambda array: tensors.from_numpy(array, device), others=lambda arrays: arrays)
    assert_same(result, run(in_jax, others=in_jax), device)


def test_a_head_takes_and_gives_tensors(device, tmp_path):
    drafting.assert_a_head_proposes_as_in_jax(device, tmp_path)


@pytest.mark.skipif(importlib.util.find_spec("torchax") is None, reason="needs torchax")
def test_on_torchax(request):
    run_tests("on_torchax.py", request)


def test_an_input_batch_gives_tensors_and_a_greedy_one_the_same_ones(device):
    meta = Metadata.from_input_batch(input_batch(as_tensor=torch.tensor), 4, device).advance([1, 2, -1, -1])
    expected = Metadata.from_input_batch(input_batch(), 4, None)
    for name in ("temperature", "min_p", "top_k", "top_p"):
        assert_same(getattr(meta, name), getattr(expected, name), device)
    assert (meta.all_greedy, meta.logprobs, meta.no_penalties) == (False, False, True)
    first, second = (Metadata.from_input_batch(input_batch(all_greedy=True), 4, device.type) for _ in "12")
    assert first.temperature is second.temperature
    assert all(a is b for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


def test_writing_to_a_batch_does_not_spoil_the_next(device):
    with torch.inference_mode(device.type == "cpu"):
        meta = harness.metadata([GREEDY], device=device)
        for tensor in (meta.temperature, *jax.tree.leaves(meta)):
            tensor.fill_(7)
    fresh, expected = harness.metadata([GREEDY], device=device), harness.metadata([GREEDY])
    assert_same((fresh, fresh.temperature), (expected, expected.temperature), device)


@pytest.mark.parametrize("like_cuda", [False, True])
def test_copying_changes_one_batch_and_no_other(like_cuda, monkeypatch):
    if like_cuda:
        monkeypatch.setattr(tensors, "SHARING_DEVICE_TYPES", ())
    cpu = torch.device("cpu")
    meta, twin = (harness.metadata([GREEDY], device=cpu) for _ in "12")
    held, temperature = jax.tree.leaves(meta), meta.temperature
    assert meta.all_greedy
    for source in (cpu, None):
        expected = harness.metadata(requests(3))
        assert meta.copy_(harness.metadata(requests(3), device=source)) is meta
        assert_same((meta, meta.temperature), (expected, expected.temperature), cpu)
        assert (meta.all_greedy, meta.no_penalties) == (False, False)
    assert_same(twin, harness.metadata([GREEDY]), cpu)
    if like_cuda:
        assert_same((held, temperature), (jax.tree.leaves(expected), expected.temperature), cpu)
    with pytest.raises(ValueError, match="padded_num_reqs=16"):
        meta.copy_(harness.metadata([GREEDY], 16))
    with pytest.raises(ValueError, match="torch device"):
        expected.copy_(meta)


def test_the_logits_decide_the_kind_of_result():
    logits, meta = random_logits(ROWS), harness.metadata([SamplingParams(seed=1)], device="cpu")
    options = {"grammar_bitmask": torch.tensor(MASKS), "stream": torch.zeros(ROWS, dtype=torch.int64)}
    out = sample(in_jax(logits), meta, torch.arange(ROWS), **options)
    assert isinstance(out.token_ids, jax.Array)
    as_tensor = tensors.from_numpy(logits, "cpu")
    assert_same(sample(logits=as_tensor, meta=meta, positions=range(ROWS), **options), out, as_tensor.device)


def test_torch_compile_goes_around_the_calls():
    def step(logits, meta):
        token_ids = sample(logits * 2, meta, torch.arange(ROWS), grammar_bitmask=MASKS).token_ids
        return token_ids + 1, meta.advance(token_ids)

    logits = tensors.from_numpy(random_logits(ROWS), "cpu")
    meta = harness.metadata(requests(4), device="cpu")
    assert_same(
        torch.compile(step, backend="eager")(logits, meta),
        jax.tree.map(np.asarray, step(logits, meta)),
        logits.device,
    )


@pytest.mark.parametrize("token_ids", [[0.5] * ROWS, [True] * ROWS, [1, 2]])
def test_bad_tokens_do_not_advance_the_history(device, token_ids):
    with pytest.raises(ValueError, match="token_ids"):
        harness.metadata([], device=device).advance(torch.tensor(token_ids))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"logits": torch.zeros(7, VOCAB)}, "logits has shape"),
        ({"logits": torch.zeros(ROWS, VOCAB, dtype=torch.int64)}, "logits must hold floats"),
        ({"meta": [GREEDY]}, "meta must be"),
        ({"positions": torch.zeros(ROWS)}, "positions must hold integers"),
        ({"positions": ["a"] * ROWS}, "positions must hold numbers"),
        ({"positions": torch.zeros(ROWS, dtype=torch.int32, device="meta")}, "positions is on meta"),
        ({"stream": 0.5}, "stream"),
        ({"stream": [1, 2]}, "stream"),
        ({"implementation": "cuda"}, "implementation"),
    ],
)
def test_a_bad_argument_is_named(device, change, named):
    arguments = {"logits": torch.zeros(ROWS, VOCAB), "meta": harness.metadata([]), "positions": [0] * ROWS}
    arguments |= change
    with pytest.raises(ValueError, match=named):
        sample(**arguments | {"logits": arguments["logits"].to(device)})


def test_an_unsupported_device_is_named():
    with pytest.raises(ValueError, match="Tensors on meta are not supported"):
        sample(torch.zeros(ROWS, VOCAB, device="meta"), harness.metadata([]), [0] * ROWS)
    for device in ("tpu", 3):
        with pytest.raises(ValueError, match="device"):
            harness.metadata([], device=device)


def test_the_public_functions_keep_their_signatures_and_docstrings():
    inner = tpu_spec.sampler.api.verify
    assert (inspect.signature(verify), verify.__doc__) == (inspect.signature(inner), inner.__doc__)
    assert pickle.loads(pickle.dumps(gather_drafts)) is gather_drafts
