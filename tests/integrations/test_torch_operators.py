"""`torch.compile(fullgraph=True)` keeps the calls in its graph."""

import jax
import numpy as np
import pytest

from tests.sampler import harness
from tests.sampler.harness import DRAFTS, ROWS, WIDTH
from tpu_spec import SamplingParams, gather_drafts, processed_logits, sample, verify
from tpu_spec.metadata.sampling_metadata import packed_of, tables_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
# Inductor takes a minute to start on a CPU.
DEVICE, BACKEND = ("cuda", "inductor") if torch.cuda.is_available() else ("cpu", "aot_eager")


def step(logits, meta, positions):
    out = sample(logits[:, 0] * 2, meta, positions, stream=7)
    drafts = out.token_ids[:, None].expand(-1, DRAFTS)
    verified = verify(logits * 2, drafts, meta, return_sampling_mask=True, logprobs_mode="raw_logits")
    rows = torch.arange(len(logits), device=logits.device)
    gathered = gather_drafts(rows, rows, rows, rows[:3] * 2, rows[:2], num_speculative_tokens=1)
    meta = meta.advance(verified.token_ids)
    return out, verified, gathered, processed_logits(logits[:, 1], meta), meta


def test_a_whole_step_is_one_graph_for_any_requests():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend(BACKEND)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for seed in range(2):
        rng = np.random.default_rng(seed)
        meta = harness.metadata(
            [harness.random_request(rng, harness.VOCAB) for _ in range(ROWS)], device=DEVICE
        )
        logits = torch.tensor(rng.normal(size=(ROWS, DRAFTS + 1, WIDTH)), dtype=torch.float32, device=DEVICE)
        arguments = (logits, meta, torch.arange(ROWS, device=DEVICE) + seed)
        results, expected = compiled(*arguments), step(*arguments)
        assert jax.tree.structure(results) == jax.tree.structure(expected)
        torch.testing.assert_close(jax.tree.leaves(results), jax.tree.leaves(expected), rtol=0, atol=0)
    assert counter.frame_count == 1
    assert torch.utils._pytree.tree_leaves(results[:3]) == jax.tree.leaves(results[:3])

    # The shape functions promise what the calls give.
    (graph,) = counter.graphs
    promised = [node.meta["example_value"] for node in graph.graph.nodes if "tpu_spec." in str(node.target)]
    out, verified, gathered, processed, meta = expected
    tables = tables_of(meta)
    history = packed_of(meta), tables.output_ids, tables.output_counts, tables.recent_outputs
    given = jax.tree.leaves((out, verified, gathered, history, processed))
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(promised)] == [(x.shape, x.dtype) for x in given]


def test_one_integer_stands_for_all_positions_in_a_compiled_call():
    compiled = torch.compile(lambda *x: sample(*x).token_ids, fullgraph=True, backend=BACKEND)
    meta = harness.metadata([SamplingParams(seed=seed) for seed in range(ROWS)], device=DEVICE)
    logits = torch.zeros(ROWS, WIDTH, device=DEVICE)
    for position in (3, 4, 5):
        assert compiled(logits, meta, position).equal(sample(logits, meta, [position] * ROWS).token_ids)


def test_a_wrong_shape_is_named_in_a_compiled_call():
    compiled = torch.compile(lambda *arguments: sample(*arguments), fullgraph=True, backend=BACKEND)
    logits, positions = torch.zeros(ROWS, WIDTH, device=DEVICE), torch.arange(3, device=DEVICE)
    with pytest.raises(ValueError, match="positions has shape"):
        compiled(logits, harness.metadata([], device=DEVICE), positions)
