"""Parts of the TPU kernel that an interpreted draw does not reach, or reaches rarely."""

import types

import jax
import jax.numpy as jnp
import pytest

from tpu_spec.backends import pallas
from tpu_spec.call import Options
from tpu_spec.float_order import largest_float
from tpu_spec.pallas_kernels.logits import Logits


@pytest.mark.parametrize("count", [3, 7, 8, 11])
def test_the_loop_that_a_tpu_unrolls_takes_every_step_in_order(count):
    def record(index, state):
        return state[0].at[state[1]].set(index), state[1] + 1

    steps, taken = Logits(None, is_interpreted=False).loop(count, record, (jnp.full(12, -1), 0), unroll=4)
    assert steps[:taken].tolist() == list(range(count))


@pytest.mark.parametrize("num_bits", [16, 32])
def test_a_search_in_which_nothing_holds_gives_minus_infinity(num_bits):
    assert largest_float(lambda value: value > jnp.inf, jnp.zeros(()), num_bits=num_bits) == -jnp.inf


@pytest.mark.parametrize(("dtype", "fits"), [(jnp.bfloat16, True), (jnp.float32, False)])
def test_a_ratio_test_too_large_for_vmem_is_left_to_xla(dtype, fits):
    logits = jax.ShapeDtypeStruct((8, 4, 262_144), dtype)
    batch = types.SimpleNamespace(logits=logits, draft_logits=logits)
    assert pallas._fits_vmem(batch, Options(vocab_size=262_144)) == fits
