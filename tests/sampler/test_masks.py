"""The stage that turns the rules that ban tokens into bits."""

import jax
import numpy as np
import pytest

from tests.sampler.hard_rows import assert_same, random_call
from tpu_spec.sampler.backends import masks


@pytest.mark.parametrize("set_bits", [masks.set_bits_in_turn, masks.scatter_bits])
def test_listed_ids_set_their_bits_and_no_others(set_bits):
    rng = np.random.default_rng(0)
    token_ids = rng.integers(-1, 200, (2, 3, 90), dtype=np.int32)  # repeated ones, and some past the words
    token_ids[0, 0], token_ids[1, 2, :32] = -1, np.arange(32)
    before = rng.random((2, 3, 160)) < 0.2
    after = before | (token_ids[..., None] == np.arange(160)).any(axis=2)
    words, expected = (np.packbits(x, axis=2, bitorder="little").view(np.int32) for x in (before, after))
    np.testing.assert_array_equal(jax.jit(set_bits)(words, token_ids), expected)


@pytest.mark.slow
def test_the_tpu_kernel_lines_flat_grammar_masks_up_with_the_draft_logits():
    function, call = random_call(0, "flat rejection", 8, 700, dtype=np.float32)
    masks_shape = call["grammar_bitmask"].shape
    call["grammar_bitmask"] = np.random.default_rng(0).integers(-(2**31), 2**31, masks_shape, dtype=np.int32)
    assert_same(function(**call, implementation="pallas"), function(**call, implementation="reference"))
