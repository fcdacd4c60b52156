"""torch CUDA tensors run in Triton alone. Without a GPU, the same code runs interpreted on CPU tensors."""

import jax
import ml_dtypes
import numpy as np
import pytest

from tests.integrations.test_hand_written_loop import assert_positions_follow_the_history
from tests.integrations.test_torch import assert_fallbacks_are_counted, assert_same
from tests.sampler import harness
from tests.sampler.harness import DRAFTS
from tpu_spec import (
    Capacities,
    SamplingParams,
    ThinkingTags,
    gather_drafts,
    processed_logits,
    sample,
    verify,
)
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.sampler.backends import probe
from tpu_spec.torch import devices, tensors

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
ON_GPU = torch.cuda.is_available()
# Wider than a shortlist, and with several tokens in each noise group.
ROWS, VOCAB = (16, 9008) if ON_GPU else (4, 600)
# Seed 4 would give a nucleus whose edge is 3e-7 from its top-p, a tie that float32 may decide either way.
SEEDS = [0, 1, 2, 3, *range(5, 13)] if ON_GPU else [0, 1]
ROOM_FOR_ANY_MASK = Capacities(max_sampling_mask=VOCAB)


@pytest.fixture
def device(triton, monkeypatch):
    if not ON_GPU:
        monkeypatch.setitem(devices._MODULES, "cpu", "tpu_spec.torch.cuda")
    return torch.device("cuda:0" if ON_GPU else "cpu")


@pytest.fixture(autouse=True)
def _expect_on_the_cpu():
    with jax.default_device(jax.local_devices(backend="cpu")[0]), np.errstate(all="ignore"):
        yield


def random_batch(rng, capacities=Capacities()):  # noqa: B008
    params = [harness.random_request(rng, VOCAB) for _ in range(ROWS)]
    prompts, outputs = (rng.integers(VOCAB, size=(ROWS, length)).tolist() for length in (200, 3))
    history = {"prompt_token_ids": prompts, "output_token_ids": outputs, "capacities": capacities}
    return {"params": params, "padded_num_reqs": ROWS, "vocab_size": VOCAB, **history}


def random_logits(rng, *leading):
    spread = rng.choice([0, 0.5, 3, 3], (*leading, 1))
    return (spread * rng.normal(size=(*leading, VOCAB))).astype(ml_dtypes.bfloat16)


def test_sample_and_processed_logits_give_the_references_results(device):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        batch, logits, positions = random_batch(rng), random_logits(rng, ROWS), rng.integers(99, size=ROWS)
        meta, on_host = Metadata.from_params(**batch, device=device), Metadata.from_params(**batch)
        tensor = tensors.from_numpy(logits, device)
        expected = sample(logits, on_host, positions, stream=seed, implementation="reference")
        assert_same(sample(tensor, meta, positions, stream=seed), expected, device)
        assert_same(processed_logits(tensor, meta), processed_logits(logits, on_host), device)


def test_positions_follow_the_history_or_are_one_integer(device):
    assert_positions_follow_the_history(device)


def test_the_count_of_fallbacks_is_a_tensor_too(device):
    assert_fallbacks_are_counted(device)


@pytest.mark.parametrize(("method", "mode"), [("rejection", "raw"), ("block", "processed")])
def test_verify_with_draft_logits_gives_the_references_results(device, method, mode):
    lengths = set()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        batch, logits = random_batch(rng, ROOM_FOR_ANY_MASK), random_logits(rng, ROWS, DRAFTS + 1)
        drafter = (logits[:, :-1] + rng.normal(0, 0.2, (ROWS, DRAFTS, VOCAB))).astype(logits.dtype)
        drafts = (drafter + 0.3 * rng.gumbel(size=drafter.shape)).argmax(axis=2)
        masks = [harness.bitmask(rng.choice(VOCAB, 3 * VOCAB), VOCAB) for _ in range(ROWS * (DRAFTS + 1))]
        options = {
            "positions": rng.integers(99, size=ROWS),
            "draft_logits": drafter,
            "method": method,
            "logprobs_mode": mode,
            "return_sampling_mask": method == "block",
            "grammar_bitmask": np.reshape(masks, (ROWS, DRAFTS + 1, -1)),
            "max_chunk_bytes": 3 << 19,
        }
        expected = verify(
            logits, drafts, Metadata.from_params(**batch), implementation="reference", **options
        )
        meta = Metadata.from_params(**batch, device=device)
        assert_same(verify(tensors.from_numpy(logits, device), drafts, meta, **options), expected, device)
        lengths.update(expected.num_sampled.tolist())
    assert len(lengths) >= 3


def test_advance_and_gather_drafts_give_what_they_give_in_jax(device):
    rng = np.random.default_rng(0)
    batch = random_batch(rng, Capacities(max_distinct_output_tokens=6))
    meta, on_host = Metadata.from_params(**batch, device=device), Metadata.from_params(**batch)
    for shape in ((ROWS,), (ROWS, 5), (ROWS, 5)):
        tokens = rng.integers(-1, 6, shape)
        meta, on_host = meta.advance(tokens), on_host.advance(tokens)
        assert_same(meta, on_host, device)
    ragged = (np.arange(10, 17), [0, 1, 2, 7, 8, 9, 4], [2, 3, 4, 5, 6], [0, 1, 4, 5, 5], [9, 3, 5, 0])
    expected = gather_drafts(*map(np.asarray, ragged), num_speculative_tokens=2)
    arrays = (torch.tensor(array, device=device) for array in ragged)
    assert_same(gather_drafts(*arrays, num_speculative_tokens=2), expected, device)


@pytest.mark.parametrize("tags", [harness.TAGS, ThinkingTags(start=[2] * 31 + [3], end=[4] * 32)])
def test_advance_follows_thinking_blocks_as_in_jax(device, tags):
    rng = np.random.default_rng(0)
    requests = {"params": [SamplingParams(thinking_token_budget=9, seed=0)] * 3, "padded_num_reqs": 4}
    requests |= {"prompt_token_ids": [[], tags.start[:-1], tags.start], "thinking_tags": tags}
    meta, on_host = (Metadata.from_params(**requests, device=place) for place in (device, None))
    rows = [[*tags.start, 7, -1, 7], [tags.start[-1], *tags.forced_end], [*tags.end, *tags.start[:-1]], [2]]
    tokens = np.array([harness.padded(row, -1, 63) for row in rows])
    assert on_host.advance(tokens).is_thinking.tolist() == [True, False, False, False]
    for step in (tokens, *rng.integers(2, 6, (len(SEEDS), 4, 5))):
        meta, on_host = meta.advance(step), on_host.advance(step)
        assert_same((meta, meta.is_thinking), (on_host, on_host.is_thinking), device)


def test_a_wrong_shape_or_back_end_is_refused(device):
    meta = Metadata.from_params([SamplingParams()], ROWS, VOCAB, device=device)
    logits, positions = torch.zeros(ROWS, VOCAB, device=device), np.zeros(ROWS, int)
    with pytest.raises(ValueError, match="logits has shape"):
        sample(logits[:, 1:], meta, positions)
    with pytest.raises(ValueError, match="implementation='pallas'"):
        sample(logits, meta, positions, implementation="pallas")


def test_a_layout_that_was_seen_serves_new_tensors_and_another_gets_its_own(device):
    rng = np.random.default_rng(0)
    params = [SamplingParams(top_k=5, seed=seed) for seed in range(ROWS)]
    meta, on_host = (Metadata.from_params(params, ROWS, VOCAB, device=place) for place in (device, None))
    wide = tensors.from_numpy(rng.normal(size=(ROWS, 2 * VOCAB + 16)).astype(ml_dtypes.bfloat16), device)
    positions = torch.arange(2 * ROWS, dtype=torch.int32, device=device)[::2]
    for logits in (wide[:, :VOCAB], wide[:, 16 : VOCAB + 16], wide[:, 1 : VOCAB + 1], wide[:, :-16:2]):
        as_array = logits.float().cpu().numpy().astype(ml_dtypes.bfloat16)
        expected = sample(as_array, on_host, positions.cpu().numpy(), implementation="reference")
        assert_same(sample(logits, meta, positions, implementation="triton"), expected, device)


def test_kernels_that_fail_the_probe_are_refused_unless_named(device, monkeypatch):
    from tpu_spec.torch import cuda

    logits, requests, positions, expected = probe.known_case(np.dtype(ml_dtypes.bfloat16), 48, 4)
    monkeypatch.setattr(probe, "known_case", lambda *_: (logits, requests, positions, np.add(expected, 1)))
    cuda._probe.cache_clear()
    arguments = (
        tensors.from_numpy(logits, device),
        Metadata.from_params(**requests, device=device),
        positions,
    )
    with pytest.raises(RuntimeError, match=r"failed their trial on 48 torch\.bfloat16 logits"):
        sample(*arguments)
    assert sample(*arguments, implementation="triton").token_ids.tolist() == list(expected)


def test_a_call_with_masks_has_a_launcher_of_its_own(device):
    logits = torch.arange(VOCAB, device=device).bfloat16().roll(2)[None] // 8
    meta = Metadata.from_params([SamplingParams(allowed_token_ids=[9, 1, 5], top_k=2)], 1, device=device)
    plain, masked = (
        sample(logits, meta, implementation="triton", return_sampling_mask=x) for x in (False, True)
    )
    assert plain.sampling_mask is None
    assert masked.sampling_mask.tolist() == [harness.padded([1, 5], -1, 1024)]
    assert masked.token_ids.equal(plain.token_ids)


@pytest.mark.gpu
@pytest.mark.parametrize("has_masks", [False, True])
def test_a_cuda_graph_replays_with_new_parameters(device, has_masks):
    rng = np.random.default_rng(0)
    meta = Metadata.from_params([harness.GREEDY], ROWS, VOCAB, device=device)
    logits = tensors.from_numpy(random_logits(rng, ROWS), device)
    positions = torch.zeros(ROWS, dtype=torch.int32, device=device)

    def two_steps(logits, meta, positions, **options):
        options["return_sampling_mask"] = has_masks
        first = sample(logits, meta, positions, **options)
        return first, sample(logits, meta.advance(first.token_ids), **options)

    two_steps(logits, meta, positions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = two_steps(logits, meta, positions)
    for _ in SEEDS:
        batch, new_logits, new_positions = (
            random_batch(rng),
            random_logits(rng, ROWS),
            rng.integers(99, size=ROWS),
        )
        meta.copy_(Metadata.from_params(**batch))
        logits.copy_(tensors.from_numpy(new_logits, device))
        positions.copy_(torch.tensor(new_positions))
        graph.replay()
        expected = two_steps(
            new_logits, Metadata.from_params(**batch), new_positions, implementation="reference"
        )
        assert_same(results, expected, device)
