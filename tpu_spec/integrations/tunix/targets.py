"""Makes an engine for a Tunix model: on this package's Llama where that is the same model, or on its own."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding

from tpu_spec.integrations.tunix import own_forward, paged_llama
from tpu_spec.integrations.tunix.worker import Convert
from tpu_spec.models import caller_mesh
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import WeightReader, read_llama, resolve_dtype
from tpu_spec.proposers.loading import Draft, load_proposer
from tpu_spec.runtime.engine import Engine

_FEWEST_SLOTS = 8  # a learner that sends one prompt a call does so from many threads
_PREFILLED_AT_ONCE = 32  # most samples repeat a prompt, and have less than a block of it left to prefill
_SMALL_BYTES = 4 << 20  # to split such an array anew, a way through the host is quicker than compiling
_DEFAULTS = {
    "num_steps": 64,  # nobody reads the tokens as they come, so the host may as well look less often
    "max_queue_len": sys.maxsize,
}


def build_engine(
    graph: Any,
    mesh: Mesh | None,
    data_type: Any,
    draft: Draft,
    draft_config: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    state: Any,
    max_model_len: int,
    num_samples: int,
) -> tuple[Engine, Convert]:
    """Returns an engine with all its programs compiled, and what turns a later state into its weights."""
    is_default_device = mesh is None or mesh.devices.ravel().tolist() == jax.devices()[:1]
    mesh, platform = None if is_default_device else caller_mesh.automatic(mesh), jax.default_backend()
    shapes = jax.tree.map(functools.partial(_shape_on, mesh), state)
    module = nnx.merge(graph, state)
    load_draft = functools.partial(load_proposer, draft, draft_config)
    if paged_llama.can_run(module):
        config = paged_llama.config_of(module, max_model_len)
        dtype = resolve_dtype(data_type or own_forward.compute_dtype(module), platform)
        read = functools.partial(paged_llama.read_weights, module=type(module), config=config)
        reader = WeightReader(None, dtype, platform, mesh)
        convert = _compiled(functools.partial(read, reader), shapes, read_llama(reader, config))
        weights = convert(state)
        proposer = load_draft(
            embedding=weights.embedding,
            lm_head=weights.lm_head and weights.lm_head.weight,
            num_target_layers=len(config.windows),
            vocab_size=config.vocab_size,
            dtype=dtype,
        )
        aux_layers = proposer.aux_layers if proposer else ()
        model = build_llama(config, weights, platform=platform, mesh=mesh, aux_layers=aux_layers)
    else:
        convert = functools.partial(_placed, shapes)
        if data_type is not None:
            convert = _compiled(functools.partial(_cast, data_type), shapes, shapes)
        weights = convert(state)
        proposer = load_draft(**own_forward.head_target(nnx.merge(graph, weights)))
        aux_layers = proposer.aux_layers if proposer else ()
        model = own_forward.as_model(graph, weights, mesh, max_model_len, aux_layers)
    slots = options.get("max_num_seqs", max(num_samples, _FEWEST_SLOTS))
    sizes = {"max_model_len": max_model_len, "max_num_seqs": slots, "min_batch_bucket": slots}
    if platform != "cpu":
        sizes["max_prefill_seqs"] = _PREFILLED_AT_ONCE
    engine = Engine(model, proposer=proposer, **{**_DEFAULTS, **sizes, **options})
    engine.precompile()
    return engine, convert


def split_like(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Splits an array that way on its own chips. `jax.device_put` would take it through the host for that."""
    mesh = caller_mesh.mesh_of(array)
    if mesh is None or not isinstance(sharding, NamedSharding) or mesh.size != sharding.num_devices:
        return array
    if array.sharding.shard_shape(array.shape) == sharding.shard_shape(array.shape):
        return array
    alike = Mesh(mesh.devices.reshape(sharding.mesh.axis_sizes), sharding.mesh.axis_names)
    return jax.jit(jnp.copy, out_shardings=NamedSharding(alike, sharding.spec))(array)


def _shape_on(mesh: Mesh | None, array: jax.Array) -> jax.ShapeDtypeStruct:
    sharding = (
        NamedSharding(mesh, caller_mesh.spec_of(array)) if mesh else SingleDeviceSharding(jax.devices()[0])
    )
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _placed(shapes: Any, state: Any) -> Any:
    """A trainer's step may return an array split in another way, as it does with LoRA's."""

    def place(like: Any, array: jax.Array) -> jax.Array:
        array = array if array.dtype == like.dtype else array.astype(like.dtype)
        if array.sharding == like.sharding:
            return array
        array = split_like(array, like.sharding) if array.nbytes > _SMALL_BYTES else array
        return jax.device_put(array, like.sharding)

    return jax.tree.map(place, shapes, state)


def _compiled(function: Callable[[Any], Any], shapes: Any, results: Any) -> Convert:
    shardings = jax.tree.map(lambda like: like.sharding, results)
    program = jax.jit(function, out_shardings=shardings).lower(shapes).compile()
    return lambda state: program(_placed(shapes, state))


def _cast(dtype: Any, state: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, state)
