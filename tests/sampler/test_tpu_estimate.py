"""The count of a kernel's work, on a kernel small enough to count by eye."""

import functools
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from scripts.tpu_estimate import decisions, mosaic, replay
from tpu_spec.pallas_kernels import block

TILES, ITERATIONS = 40, 100
SHAPE = jax.ShapeDtypeStruct((16, TILES * 128), jnp.float32)


def launch(rows, interpret=False):
    """Squares a block of 40 tiles 100 times, in two additions and a product, if it starts with a 1."""

    def kernel(source, result):
        def work():
            return lax.fori_loop(0, ITERATIONS, lambda _, x: (x + 1) * (x + 2), source[...])

        result[...] = block.if_any(source[:, :128] == 1, work, source[...])

    spec = pl.BlockSpec((8, SHAPE.shape[1]), lambda index: (index, 0))
    return pl.pallas_call(
        kernel, SHAPE, grid=(2,), in_specs=[spec], out_specs=spec, interpret=interpret, name="squares"
    )(rows)


@pytest.fixture(scope="module")
def replayer_and_recorder():
    with decisions.tagging():
        kernels = mosaic.kernels_of(mosaic.lower("v5e", launch, SHAPE))
    return replay.Replay(kernels), decisions.recorder(functools.partial(launch, interpret=True), [SHAPE])


def rows_starting_with(*firsts):
    return np.repeat(np.float32(firsts), 8)[:, None] + np.zeros(SHAPE.shape, np.float32)


def test_a_branch_counts_as_often_as_it_was_taken(replayer_and_recorder):
    replayer, record = replayer_and_recorder
    none, one, both = (replayer.count(record(rows_starting_with(*x))) for x in ((0, 0), (0, 1), (1, 1)))
    assert both.bundles - one.bundles == one.bundles - none.bundles
    assert one.bundles - none.bundles == pytest.approx(
        ITERATIONS * TILES * 3 / 4, rel=0.04
    )  # four slots a bundle
    assert none.hbm_bytes == both.hbm_bytes == 2 * 4 * SHAPE.size


@pytest.mark.parametrize("outcomes", [(1,), (1, 1, 1)])
def test_a_record_that_does_not_fit_the_kernel_is_refused(replayer_and_recorder, outcomes):
    replayer, record = replayer_and_recorder
    (tag,) = record(rows_starting_with(0, 0))
    with pytest.raises(RuntimeError, match="decisions than the interpreted"):
        replayer.count({tag: deque(outcomes)})


def test_a_decision_that_no_lowered_kernel_makes_is_refused(replayer_and_recorder):
    replayer, record = replayer_and_recorder
    (tag,) = record(rows_starting_with(0, 0))
    with pytest.raises(RuntimeError, match="fewer decisions"):
        replayer.count({tag: deque([0, 0]), tag + 1: deque([1])})
    assert replayer.count({tag: deque([0, 0]), tag + 1: deque([1])}, may_drop=True).bundles > 0


def test_importing_the_estimate_leaves_the_other_tests_their_gpu():
    code = "import jax, scripts.tpu_estimate.__main__; assert jax.config.jax_platforms == 'cuda,cpu'"
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)
