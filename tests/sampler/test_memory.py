"""`verify` keeps its temporaries within the budget, however many requests there are."""

import jax
import jax.numpy as jnp
import pytest

from tpu_spec import Capacities, verify
from tpu_spec.metadata.sampling_metadata import metadata_shape

BUDGET, VOCAB = 256 << 20, 151_936


def bytes_beyond_inputs(num_reqs, method, dtype, *, is_flat=False, has_grammar=True, sharding=None):
    def shape(*sizes, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(sizes, dtype)

    rows = (num_reqs * 5,) if is_flat else (num_reqs, 5)
    arguments = {
        "target_logits": shape(*rows, VOCAB, dtype=dtype),
        "draft_token_ids": shape(num_reqs, 4),
        "meta": metadata_shape(num_reqs, VOCAB, Capacities()),
        "positions": shape(num_reqs),
        "draft_logits": shape(num_reqs, 4, VOCAB, dtype=dtype),
        "grammar_bitmask": shape(*rows, VOCAB // 32) if has_grammar else None,
        "cu_num_logits": shape(num_reqs + 1) if is_flat else None,
    }
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    function = jax.jit(lambda arguments: verify(**arguments, method=method, logprobs_mode="processed"))
    analysis = function.lower(arguments).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_reqs", "method", "dtype", "is_flat"),
    [
        (256, "coupled", jnp.bfloat16, False),
        (256, "rejection", jnp.float32, True),
        (2560, "coupled", jnp.float32, True),
        (2560, "block", jnp.bfloat16, False),
    ],
)
def test_verify_stays_within_256_mib(num_reqs, method, dtype, is_flat):
    assert 1 << 20 < bytes_beyond_inputs(num_reqs, method, dtype, is_flat=is_flat) < BUDGET
