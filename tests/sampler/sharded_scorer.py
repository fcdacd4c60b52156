"""Scores on four CPU devices, or in two torch processes. test_scorer.py runs it."""

import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

from tests.sampler.test_scorer import (
    as_on_an_accelerator,
    assert_results,
    expected_results,
    random_case,
    results_in_jax,
)
from tpu_spec import token_logprobs


def in_jax(axis_type, has_masks):
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), axis_types=(axis_type,) * 2)
    logits, *others = random_case(has_masks)
    values, gradient, by_temperature = expected_results(logits, *others)
    one_more = ((0, 0), (0, 0), (0, 1))
    by_row, by_both = NamedSharding(mesh, jax.P("fsdp")), NamedSharding(mesh, jax.P("fsdp", None, "tp"))
    logits = jax.device_put(np.pad(logits, one_more, constant_values=-np.inf), by_both)
    others = jax.device_put(others, by_row)
    compiled = jax.jit(results_in_jax).lower(logits, *others).compile()
    results = compiled(logits, *others)
    assert_results(results, (values, np.pad(gradient, one_more), by_temperature))
    assert results[1].sharding.is_equivalent_to(by_both, 3)
    text = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert "all-reduce" in text
    assert not re.search(r"\[[\d,]*,302\]", text)  # no device ever holds a whole row


def at_a_trainers_size():
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), axis_types=(AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, jax.P("fsdp", None, "tp"))
    logits = jax.ShapeDtypeStruct((8, 512, 151_936), "bfloat16", sharding=sharding)
    ids = [jax.ShapeDtypeStruct(shape, "int32") for shape in ((8, 512), (8, 512, 1024))]
    loss = jax.value_and_grad(lambda x, token_ids, masks: token_logprobs(x, token_ids, 0.7, masks).mean())
    compiled = jax.jit(loss).lower(logits, *ids).compile()
    assert not re.search(r"\[[\d,]*,151936\]", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * logits.size / mesh.size / 4


def in_torch(rank, folder):
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))
    for has_masks in (False, True):
        logits, token_ids, temperature, masks, weights = case = random_case(has_masks)
        logits = distribute_tensor(torch.tensor(logits), mesh, [Shard(2)]).requires_grad_()
        temperature = torch.tensor(temperature, requires_grad=True)
        values = token_logprobs(logits, token_ids, temperature, masks)
        values.backward(torch.tensor(weights))
        assert logits.grad.placements == (Shard(2),)
        assert_results(
            (values.detach(), logits.grad.full_tensor(), temperature.grad), expected_results(*case)
        )
    torch.distributed.destroy_process_group()


if __name__ == "__main__" and sys.argv[1] == "jax":
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        for has_masks in (False, True):
            in_jax(axis_type, has_masks)
    at_a_trainers_size()
    jax.clear_caches()
    jax.lax.platform_dependent = as_on_an_accelerator
    in_jax(AxisType.Explicit, has_masks=True)
elif __name__ == "__main__":
    import torch.distributed.tensor

    torch.multiprocessing.start_processes(in_torch, (sys.argv[2],), nprocs=2, start_method="fork")
