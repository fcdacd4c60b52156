"""`count_fallbacks` tells which requests left the fast path, and changes no result."""

import functools

import jax
import numpy as np
import pytest

from tests.sampler import hard_rows
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.pallas_kernels import vmem

VOCAB = 4501
# Logprobs of more than 128 tokens do not fit the kernel's results.
FAST, SLOW = SamplingParams(top_k=5, seed=1), SamplingParams(logprobs=130, seed=2)


def counts(**options):
    """Returns the counts of `sample`, and of `verify` with 2, 2, 0 and 1 drafts."""
    meta = TPUSupportedSamplingMetadata.from_params(
        [FAST, SLOW, SLOW, SLOW], 8, VOCAB, capacities=hard_rows.CAPACITIES
    )
    logits = np.random.default_rng(0).normal(0, 3, (8, 3, VOCAB)).astype(np.float32)
    drafts = np.array([[1, 2], [1, 2], [-1, -1], [1, -1]] * 2)
    found = []
    for call in (functools.partial(sample, logits[:, 0]), functools.partial(verify, logits, drafts)):
        output, count = call(meta, np.arange(8), count_fallbacks=True, **options)
        np.testing.assert_array_equal(
            output.token_ids, call(meta, np.arange(8), implementation="reference").token_ids
        )
        found.append(jax.device_get(count).tolist())
    return found


WITH_FALLBACKS = [[0, 1, 1, 1, 0, 0, 0, 0], [0, 3, 1, 2, 0, 0, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "expected"), [("pallas", WITH_FALLBACKS), ("xla", [[0] * 8] * 2)])
def test_each_request_has_its_own_count(implementation, expected):
    assert counts(implementation=implementation) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sample", "draft"])
def test_rows_too_large_for_vmem_are_drawn_by_xla(monkeypatch, kind):
    monkeypatch.setattr(vmem, "_chips_bytes", lambda _: 1 << 10)
    function, call = hard_rows.random_call(0, kind, 8, 300)
    hard_rows.assert_same(
        function(**call, implementation="pallas"), function(**call, implementation="reference")
    )
    if kind == "sample":
        assert sample(**call, implementation="pallas", count_fallbacks=True)[1].tolist() == [1] * 8
