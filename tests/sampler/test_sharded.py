"""Sharded logits give the tokens of a single device. The meshes need a process of their own."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.sampler.harness import GREEDY, ROWS, VOCAB, metadata
from tests.tpu_lowering import lowered_for_tpu
from tpu_spec import sample


@pytest.mark.slow
@pytest.mark.parametrize(
    "marks", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)]
)
def test_meshes_of_eight_devices_give_the_single_device_results(marks):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", marks, "tests/sampler/on_eight_devices.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device(kind):
    mesh = jax.make_mesh((1,), ("model",), axis_types=(kind,))
    logits, meta = np.arange(ROWS * VOCAB, dtype=np.float32).reshape(ROWS, -1), metadata([GREEDY])
    placed = jax.device_put(logits, NamedSharding(mesh, PartitionSpec(None, "model")))
    assert sample(placed, meta).token_ids.tolist() == [VOCAB - 1] * ROWS
    assert "tpu_custom_call" in lowered_for_tpu(sample, placed, meta)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_axis": "model"}, "pass mesh= too"),
        ({"mesh": "2x4"}, "mesh must be a jax.sharding.Mesh"),
        (
            {"mesh": jax.sharding.AbstractMesh((4,), ("model",)), "vocab_axis": "tensor"},
            "vocab_axis='tensor'",
        ),
    ],
)
def test_a_placement_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample(np.zeros((ROWS, VOCAB), np.float32), metadata([GREEDY]), np.zeros(ROWS, np.int32), **options)
