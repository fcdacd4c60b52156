"""The programs that an engine needs, and their argument shapes. Compiling them takes no weights."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from tpu_spec.compilation.compile_cache import NAME_PREFIX
from tpu_spec.core.jax_settings import usual_numerics
from tpu_spec.metadata.layout import bitmask_words
from tpu_spec.metadata.sampling_metadata import metadata_shape, packed_of, tables_of
from tpu_spec.models import parallel
from tpu_spec.models.interface import ExtraInput
from tpu_spec.proposers.drafts import Drafts
from tpu_spec.proposers.interface import SCOPE_WORDS, Proposer
from tpu_spec.runtime.fused_step import FusedStep, State, Weights
from tpu_spec.runtime.report import Report
from tpu_spec.serving.table import Table

# The whole call becomes one CUDA graph. Otherwise the host reads the condition of every loop and branch.
_GPU_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # A kernel of ours is captured anew whenever its arrays lie where they have not lately.
    "xla_cmd_buffer_trace_cache_size": 128,
}
# Kernels that do not depend on each other run side by side, which hides most of a step's bookkeeping. They
# then cannot share memory, which a prefill needs much of.
_OVERLAPPING = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# When a program's scratch memory lies elsewhere than in its last call, the host rewrites every node of its
# graph. So the allocator gets gaps, which inputs and reports fill without moving anything.
_GPU_GAP_BYTES = (64 << 10,) * 24 + (1 << 20,) * 4


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # pytrees of `jax.ShapeDtypeStruct`
    mesh: Mesh | None = None
    results: Any = None  # with a mesh: a pytree prefix of the results, for their shardings
    overlaps_kernels: bool = False

    @usual_numerics()
    def lower(self, sharding: Sharding | None = None) -> jax.stages.Lowered:
        """Lowers for the mesh, the device that `sharding` names, or the default one."""
        options: dict[str, Any] = {}
        if self.mesh is not None:
            sharding = NamedSharding(self.mesh, PartitionSpec())
            options["out_shardings"] = jax.tree.map(lambda x: mesh_sharding(x) or sharding, self.results)
        elif sharding is not None:  # a program without arguments would otherwise be for the default device
            options["out_shardings"] = sharding
        device: Any = next(iter(sharding.device_set if sharding else jax.devices()))
        if device.platform == "gpu":
            options["compiler_options"] = _GPU_OPTIONS | (_OVERLAPPING if self.overlaps_kernels else {})
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh_sharding(x) or sharding),
            self.arguments,
        )
        donated = [index for index, x in enumerate(arguments) if isinstance(x, State | Table)]
        with _on(self.mesh):
            return jax.jit(self.function, donate_argnums=donated, **options).lower(*arguments)

    def compile(self, sharding: Sharding | None = None) -> jax.stages.Compiled:
        return self.lower(sharding).compile()


def mesh_sharding(array: Any) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _on(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """The caller may have set a mesh of their own."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=mesh_sharding(array))


def _with_shapes(proposer: Proposer, shapes: Mapping[int, Any]) -> Proposer:
    """Returns a proposer that has these shapes in place of the arrays with these ids.

    One of the caller's own class may have state that the caller goes on using, so it is never copied.
    """
    is_built_in = type(proposer).__module__.startswith("tpu_spec.proposers.")
    if not is_built_in or not any(id(leaf) in shapes for leaf in jax.tree.leaves(proposer.params)):
        return proposer
    result = copy.copy(proposer)
    parts = {name: _with_shapes(x, shapes) for name, x in vars(proposer).items() if isinstance(x, Proposer)}
    vars(result).update(parts, params=jax.tree.map(lambda x: shapes.get(id(x), x), proposer.params))
    return result


def _integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _booleans(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.bool_)


class Programs:
    """One program to start, one to admit, one or two to prefill, and one to decode for each bucket and K.

    Attributes:
        step: with shapes in place of the target's arrays, also in the proposer, so that it keeps none alive.
        weights: the shape of every array of the target, and of those that the proposer does not share.
        places: where each leaf of `Weights` is in that list.
    """

    @usual_numerics()
    def __init__(self, step: FusedStep) -> None:
        leaves, self._structure = jax.tree.flatten(step.weights)
        arrays = jax.tree.leaves(step.target.params)
        self.places, of_target = list(range(len(arrays))), {id(x): place for place, x in enumerate(arrays)}
        for leaf in leaves[len(arrays) :]:
            self.places.append(of_target.get(id(leaf), len(arrays)))
            arrays += [] if id(leaf) in of_target else [leaf]
        self.weights = [_shape_of(array) for array in arrays]
        target = dataclasses.replace(step.target, params=self.unflatten(self.weights).target)
        shared = {key: self.weights[place] for key, place in of_target.items()}
        proposer = step.proposer and _with_shapes(step.proposer, shared)
        self.step, self._config = dataclasses.replace(step, target=target, proposer=proposer), step.config
        self._prefills = {self.prefill_name(count): count for count in self._config.prefill_widths}
        self._decodes = {
            self.decode_name(size, k): (size, k)
            for size in self._config.batch_buckets
            for k in step.draft_widths
        }

    @property
    def names(self) -> list[str]:
        return ["start", "admit", *self._prefills, *self._decodes]

    def prefill_name(self, num_reqs: int) -> str:
        return "prefill" if num_reqs == 1 else f"prefill {num_reqs}"

    def decode_name(self, num_reqs: int, k: int) -> str:
        return f"decode {num_reqs}" + (f" k{k}" if len(self.step.draft_widths) > 1 else "")

    def __getitem__(self, name: str) -> Program:
        step, state, replicated = self.step, self.state, _integers()
        if name == "start":
            gaps = _GPU_GAP_BYTES if jax.default_backend() == "gpu" else ()
            shapes = state, [[jax.ShapeDtypeStruct((size,), jnp.uint8)] * 2 for size in gaps]
            return self._program(
                name, lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), (), shapes
            )
        if name == "admit":
            meta = self._metadata(count := self._config.num_admitted_at_once)
            width = 2 + SCOPE_WORDS + self._config.max_model_len + packed_of(meta).shape[1]
            arguments: tuple[Any, ...] = state.table, _integers(count, width), tables_of(meta)
            return self._program(name, step.admit, arguments, state.table)
        run: Callable[..., tuple[State, Report]]
        inputs: tuple[Any, ...]
        if name in self._prefills:
            size = self._prefills[name]
            run, inputs = step.prefill, self._prefill_inputs(size)
        else:
            size, k = self._decodes[name]
            blocks = _integers(size, self._config.blocks_per_sequence)
            run, inputs = step.decode, (blocks, _integers(), self.grammar_bitmask(size, k + 1))

        def on_slots(weights: list[Any], state: State, columns: jax.Array, *rest: Any) -> Any:
            """The slots stand before the first input's columns, so that one copy brings both."""
            rows, report = run(self.unflatten(weights), state.take(columns[:, 0]), columns[:, 1:], *rest)
            return state.put(columns[:, 0], rows), report.packed()

        arguments = self.weights, state, _integers(size, 1 + inputs[0].shape[1]), *inputs[1:]
        program = self._program(name, on_slots, arguments, (state, replicated))
        return program._replace(overlaps_kernels=name in self._decodes and program.mesh is None)

    def _program(
        self, name: str, run: Callable[..., Any], arguments: tuple[Any, ...], results: Any
    ) -> Program:
        def function(*arguments: Any) -> Any:
            return run(*arguments)

        function.__name__ = NAME_PREFIX + name.replace(" ", "_")
        return Program(function, arguments, self.step.target.mesh, results)

    def unflatten(self, weights: list[Any]) -> Weights:
        return jax.tree.unflatten(self._structure, [weights[place] for place in self.places])

    def grammar_bitmask(self, num_reqs: int, num_positions: int) -> jax.ShapeDtypeStruct:
        return _integers(num_reqs, num_positions, bitmask_words(self.step.target.vocab_size))

    def _prefill_inputs(self, count: int) -> tuple[Any, ...]:
        chunk = (count, self._config.prefill_widths[count])
        extra_inputs = {
            name: ExtraInput(jax.ShapeDtypeStruct((*chunk, *token.shape), token.dtype), _booleans(count))  # type: ignore[arg-type]
            for name, token in self.step.target.extra_inputs.items()
        }
        chunks = _integers(count, 4 + self._config.blocks_per_sequence)
        return chunks, self.grammar_bitmask(count, 1), extra_inputs

    def _metadata(self, count: int) -> Any:
        return metadata_shape(count, self.step.target.vocab_size, self._config.request_capacities)

    @functools.cached_property
    @usual_numerics()
    def state(self) -> State:
        step, count = self.step, self._config.max_num_seqs
        cache_size = (self._config.pool_size, self._config.block_size)
        token_ids, scope = _integers(count, self._config.max_model_len), _integers(count, SCOPE_WORDS)
        drafts = Drafts(_integers(count, step.num_drafts))
        state = State(
            Table(self._metadata(count), token_ids, scope, _booleans(count), drafts),
            _integers(count),
            step.target.cache_shape(*cache_size),
            step.proposer.cache_shape(*cache_size) if step.proposer and step.num_drafts else (),
        )
        if self._config.method == "coupled":
            return state

        # Whether drafts come with logits is the proposer's choice, which shows in what it returns.
        with _on(mesh := step.target.mesh):
            row = jax.eval_shape(State.take, state, _integers(1))
            row = row._replace(target_cache=state.target_cache, proposer_cache=state.proposer_cache)
            row, _ = jax.eval_shape(step.prefill, self.unflatten(self.weights), row, *self._prefill_inputs(1))
        if (logits := row.table.drafts.logits) is not None:
            by_column = None
            if mesh and logits.shape[-1] % mesh.size == 0:
                by_column = NamedSharding(mesh, parallel.along(2, mesh))
            logits = jax.ShapeDtypeStruct((count, *logits.shape[1:]), logits.dtype, sharding=by_column)
        return state._replace(table=state.table._replace(drafts=state.table.drafts._replace(logits=logits)))
