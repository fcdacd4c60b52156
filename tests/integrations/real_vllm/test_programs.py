"""What the plug-in's programs send between two devices, read from the compiled code."""

import concurrent.futures
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.integrations.real_vllm import engines
from tpu_spec import Capacities
from tpu_spec.integrations.vllm.histories import empty_histories, tiers_of
from tpu_spec.integrations.vllm.programs import Axes, Programs

ROWS, VOCAB, WIDTH = 8, 32_000, 16


def largest_gather(program, *args):
    """Returns the size of the largest array that a collective leaves whole on each device."""
    results = re.findall(
        r"= (.*?) (?:all-gather|all-reduce)(?:-start)?\(", program.lower(*args).compile().as_text()
    )
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def largest_gathers(mode):
    jax.config.update("jax_num_cpu_devices", 2)
    axes = Axes(Mesh(np.array(jax.devices())[None], ("data", "model")), ("data",), ("data",), ("model",))
    tiers = tiers_of(Capacities(max_logprobs=128), 4096)
    programs = Programs(axes, tiers, mode, return_sampling_mask=mode == "processed_logprobs")
    histories = jax.eval_shape(lambda: empty_histories(ROWS + 1, VOCAB, tiers[-1]))
    logits = jax.ShapeDtypeStruct((ROWS, VOCAB), jnp.bfloat16, sharding=axes.logits)
    by_vocabulary = NamedSharding(axes.mesh, PartitionSpec(None, "model"))
    head = jax.ShapeDtypeStruct((WIDTH, VOCAB), jnp.bfloat16, sharding=by_vocabulary)
    ids, plan = np.zeros(ROWS, np.int32), np.zeros((ROWS, 5), np.int32)
    prompt = head, None, np.zeros((ROWS, WIDTH), np.float32), ids, np.int32(5)
    with jax.set_mesh(axes.mesh):
        return {
            "sample": largest_gather(programs.sample, histories, logits, ids),
            "verify": largest_gather(programs.verify, histories, logits, ids, plan),
            "prompt": largest_gather(
                programs.score, lambda head, states, _: states @ head, VOCAB, 20, *prompt
            ),
            "planted": largest_gather(jax.jit(jax.nn.log_softmax, out_shardings=axes.whole), logits),
        }


@pytest.mark.parametrize(
    "mode",
    [
        "raw_logprobs",
        *(
            pytest.param(mode, marks=pytest.mark.exhaustive)
            for mode in ("processed_logprobs", "raw_logits", "processed_logits")
        ),
    ],
)
def test_the_programs_that_give_logprobs_gather_less_than_one_row_of_logits(mode):
    with concurrent.futures.ProcessPoolExecutor(1, engines._context) as pool:
        sizes = pool.submit(largest_gathers, mode).result()
    assert sizes.pop("planted") == ROWS * VOCAB
    assert max(sizes.values()) < VOCAB / 2, sizes
