"""Parts of the TPU kernel that an interpreted draw does not reach, or reaches rarely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_spec.core.float_order import largest_float, next_float
from tpu_spec.pallas_kernels.logits import Logits


def on_a_tpu():
    return Logits(None, None, vocab_size=0, is_interpreted=False)


@pytest.mark.parametrize("count", [3, 7, 8, 11])
def test_the_loop_that_a_tpu_unrolls_takes_every_step_in_order(count):
    def record(index, state):
        return state[0].at[state[1]].set(index), state[1] + 1

    steps, taken = on_a_tpu().loop(count, record, (jnp.full(12, -1), 0), unroll=4)
    assert steps[:taken].tolist() == list(range(count))


@pytest.mark.parametrize("num_bits", [16, 32])
def test_a_search_in_which_nothing_holds_gives_minus_infinity(num_bits):
    assert largest_float(lambda value: value > jnp.inf, jnp.zeros(()), num_bits=num_bits) == -jnp.inf


@pytest.mark.parametrize("count", [3, 8, 11])
def test_an_update_in_batches_stores_each_result_once(count):
    stored = jax.new_ref(jnp.zeros(12, jnp.int32))

    def store(index, result):
        stored[index] += result

    on_a_tpu().update(count, lambda index: index + 1, store, batch=4)
    assert stored[...].tolist() == [*range(1, count + 1), *[0] * (12 - count)]


def test_the_next_float_is_the_least_above():
    values = np.array([-np.inf, -2.5, -0.0, 0.0, 1e-30, 7], np.float32)
    expected = np.where(values == 0, np.finfo(np.float32).tiny, np.nextafter(values, np.float32(np.inf)))
    np.testing.assert_array_equal(next_float(values), expected)
