"""Tunix on four CPU devices. `test_tunix.py` runs this in a process of its own."""

import runpy
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from tunix.rl.utils import is_sharing_weights

from tests.integrations.tunix_models import (
    CONFIG,
    PROMPTS,
    assert_has_the_trainers_logprobs,
    make_model,
    make_rollout,
    random_like,
)
from tpu_spec.compilation.compile_counter import record_compiles

EXAMPLE = Path(__file__).parents[2] / "examples/tunix_grpo.py"


def mesh_of(devices, shape):
    return jax.sharding.Mesh(np.reshape(devices, shape), ("fsdp", "tp"))


def test_grpo_raises_the_reward_and_repeats_and_compiles_only_at_first():
    train, first, second, compiles = runpy.run_path(EXAMPLE)["train"], [], [], set()
    with record_compiles(lambda *_: compiles.add((len(first), threading.current_thread().name))):
        train(report=first.append)
    train(report=second.append)
    rewards = [float(line.split()[1].rstrip(":")) for line in first]
    assert len(rewards) == 12
    assert rewards[-1] > rewards[0] + 0.3
    assert first == second
    # A round is reported between its rollouts and its step, so Tunix compiles that after one report.
    assert max(num_reports for num_reports, _ in compiles) == 1
    assert {num_reports for num_reports, thread in compiles if thread.startswith("tpu_spec")} == {0}


@pytest.mark.parametrize(
    ("family", "lora", "devices", "shape"),
    [
        ("gemma3", {}, slice(0, 4), (2, 2)),
        ("qwen2", {}, slice(2, 4), (1, 2)),
        pytest.param("qwen2", {}, slice(0, 4), (2, 2), marks=pytest.mark.exhaustive),
        pytest.param("llama", None, slice(3, 4), (1, 1), marks=pytest.mark.exhaustive),
    ],
)
def test_rollouts_on_the_trainers_chips_or_on_others(family, lora, devices, shape):
    is_shared, mesh = shape == (2, 2), mesh_of(jax.devices()[devices], shape)
    trainers = mesh if is_shared else mesh_of(jax.devices()[:2], (2, 1))
    model, trained = make_model(family, lora), (nnx.Param if lora is None else nnx.LoRAParam,)
    nnx.update(model, jax.device_put(nnx.state(model), nnx.get_named_sharding(nnx.state(model), trainers)))
    rollout = make_rollout(model, mesh, implementation=None)
    assert is_sharing_weights(model, rollout.model()) == is_shared
    with mesh:
        rollout.generate(PROMPTS, CONFIG)
        whole = jax.NamedSharding(trainers, jax.P())  # a trainer's step may change how an array is split
        nnx.update(model, jax.device_put(random_like(nnx.state(model, trained), 1), whole))
        if not is_shared:
            # Tunix's `sync_weights` forbids a way through the host, which unequal numbers of chips need.
            with jax.transfer_guard_host_to_device("disallow_explicit" if mesh.size == 2 else "allow"):
                rollout.update_params(nnx.state(model, trained), trained)
        with record_compiles() as compiled:
            output = rollout.generate(PROMPTS, CONFIG)
    assert compiled == []
    assert_has_the_trainers_logprobs(output, model)
