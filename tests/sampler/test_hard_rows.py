"""Each back end equals the reference on wide rows, with every parameter on."""

import jax
import numpy as np
import pytest

from tests.sampler.hard_rows import assert_same, random_call

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("sample", "processed"),
        ("draft", "raw"),
        ("block", "raw"),
        pytest.param("sample", "raw", marks=pytest.mark.exhaustive),
        pytest.param("flat coupled", "raw", marks=pytest.mark.exhaustive),
        pytest.param("flat rejection", "processed", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("implementation", ["xla", "pallas", "triton"], indirect=True)
def test_a_back_end_equals_the_reference(implementation, kind, mode):
    is_interpreted_triton = implementation == "triton" and jax.default_backend() != "gpu"
    num_seeds, num_requests, vocab_size = (1, 4, 700) if is_interpreted_triton else (12, 11, 4501)
    for seed in range(num_seeds):
        function, call = random_call(seed, kind, num_requests, vocab_size, is_usual=seed % 3 == 2)
        actual, expected = (
            function(**call, logprobs_mode=mode, implementation=name)
            for name in (implementation, "reference")
        )
        assert_same(actual, expected)


@pytest.mark.parametrize(
    "kind",
    ["flat coupled", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("rejection", "flat block"))],
)
def test_the_tpu_kernel_takes_a_batch_in_pieces_when_its_copies_have_no_room(kind):
    for seed in range(3):  # 19 requests make three pieces, of which the last overlaps
        function, call = random_call(seed, kind, 19, 700, dtype=np.float32)
        in_pieces = function(**call, max_chunk_bytes=1, implementation="pallas")
        assert_same(in_pieces, function(**call, implementation="reference"))
