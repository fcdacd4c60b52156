"""Lets a proposer take what a caller's own model gives it: torch tensors, or arrays on any mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, PartitionSpec

from tpu_spec.models import caller_mesh
from tpu_spec.torch import tensor_calls, tensors

Propose = TypeVar("Propose", bound=Callable[..., Any])


def target_weights(embedding: Any, lm_head: Any, dtype: Any) -> tuple[Any, Any, Any, Mesh | None]:
    """Returns a target's embedding [V, H] and LM head [H, V] for a head, the head's dtype, and the mesh.

    A tensor's LM head may also be [V, H], as torch keeps it.
    """
    if tensors.is_tensor(lm_head) and lm_head.shape[0] != embedding.shape[1]:
        lm_head = lm_head.T
    weights = [tensors.weight_for_jax(x) if tensors.is_tensor(x) else x for x in (embedding, lm_head)]
    if mesh := caller_mesh.mesh_of(weights):
        mesh = caller_mesh.automatic(mesh)
        weights = caller_mesh.moved_to(mesh, weights)
    embedding, lm_head = weights
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    return (
        embedding,
        lm_head,
        jax.numpy.dtype(dtype or (embedding if lm_head is None else lm_head).dtype),
        mesh,
    )


def for_any_arrays(propose: Propose) -> Propose:
    """Wraps a `Proposer.propose` that is written for JAX arrays with automatic axes."""

    @functools.wraps(propose)
    def call(self: Any, params: Any, cache: Any, step: Any, sampler: Any) -> Any:
        fixed = tuple((name, value) for name, value in vars(step).items() if isinstance(value, int))
        arrays = {name: value for name, value in vars(step).items() if not isinstance(value, int)}
        inputs = {"params": params, "cache": cache, "arrays": arrays, "sampler": sampler}
        device = tensor_calls.device_among(inputs)
        if device is None and _explicit_mesh(inputs) is None:
            return propose(self, params, cache, step, sampler)
        programs, key = vars(self).setdefault("_programs", {}), (propose, type(step), fixed)
        if key not in programs:
            kind: Callable[..., Any] = type(step)
            programs[key] = _program(functools.partial(propose, self), functools.partial(kind, **dict(fixed)))
        run = (
            programs[key]
            if device is None
            else functools.partial(tensor_calls.call_on, device, programs[key])
        )
        return run(**inputs, implementation=sampler.implementation)

    return call  # type: ignore[return-value]


def _program(propose: Callable[..., Any], make_step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.partial(jax.jit, static_argnames="implementation")
    def propose_drafts(params: Any, cache: Any, arrays: Any, sampler: Any, implementation: str | None) -> Any:
        def run(params: Any, cache: Any, arrays: Any, sampler: Any) -> Any:
            return propose(params, cache, make_step(**arrays), sampler)

        inputs = params, cache, arrays, dataclasses.replace(sampler, implementation=implementation)
        if (mesh := _explicit_mesh(inputs)) is None:
            return run(*inputs)
        on_mesh = dataclasses.replace(inputs[-1], mesh=caller_mesh.automatic(mesh))
        return _with_auto_axes(run, mesh, (*inputs[:-1], on_mesh))

    return propose_drafts


def _with_auto_axes(run: Callable[..., Any], mesh: Any, inputs: tuple[Any, ...]) -> Any:
    """The drafts come back whole on every chip, and the cache split as it came."""
    automatic = caller_mesh.automatic(mesh)
    with jax.sharding.use_abstract_mesh(automatic):
        drafts, cache = run(*jax.sharding.reshard(inputs, PartitionSpec()))

    def like(new: jax.Array, old: jax.Array) -> jax.Array:
        sharding = jax.typeof(old).sharding
        return new if sharding.mesh != mesh else jax.sharding.reshard(new, sharding.spec)

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(drafts, PartitionSpec()), jax.tree.map(like, cache, inputs[1])


def _explicit_mesh(arrays: Any) -> Any:
    """Returns the abstract mesh with explicit axes that is set, or that an array is on."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    return next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if mesh.explicit_axes), None)
