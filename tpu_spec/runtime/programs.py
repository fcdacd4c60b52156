"""The programs that an engine needs, and their argument shapes. Compiling them takes no weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from tpu_spec.metadata.layout import bitmask_words
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.models.interface import ExtraInput
from tpu_spec.proposers.drafts import Drafts
from tpu_spec.runtime.fused_step import Chunk, FusedStep, Request, Slots, State, Weights

# Profiles, the recompile guard and the files of the compilation cache show a program under this name.
NAME_PREFIX = "tpu_spec_"


@contextlib.contextmanager
def usual_numerics() -> Iterator[None]:
    """Sets the caller's 64-bit types and strict broadcasting aside, for this thread alone.

    JAX's attention kernel takes neither, and the state's types must not depend on them.
    """
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        yield


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # pytrees of `jax.ShapeDtypeStruct`
    mesh: Mesh | None = None
    results: Any = None  # with a mesh: a pytree prefix of the results, for their shardings

    @usual_numerics()
    def lower(self, sharding: Sharding | None = None) -> jax.stages.Lowered:
        """Lowers for the mesh, the device that `sharding` names, or the default one."""
        shardings: dict[str, Any] = {}
        if self.mesh is not None:
            sharding = NamedSharding(self.mesh, PartitionSpec())
            shardings["out_shardings"] = jax.tree.map(lambda x: mesh_sharding(x) or sharding, self.results)
        elif sharding is not None:  # a program without arguments would otherwise be for the default device
            shardings["out_shardings"] = sharding
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh_sharding(x) or sharding),
            self.arguments,
        )
        donated = [index for index, argument in enumerate(arguments) if isinstance(argument, State)]
        return jax.jit(self.function, donate_argnums=donated, **shardings).lower(*arguments)

    def compile(self, sharding: Sharding | None = None) -> jax.stages.Compiled:
        return self.lower(sharding).compile()


def mesh_sharding(array: Any) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _booleans(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.bool_)


class Programs:
    """One program to start, one to admit, one to prefill, and one to decode for each batch bucket.

    Attributes:
        weights: every array of the target and the proposer. One that they share is there once.
    """

    def __init__(self, step: FusedStep) -> None:
        self._step = step
        self._config = step.config
        leaves, self._structure = jax.tree.flatten(
            Weights(step.target.params, step.proposer.params if step.proposer else ())
        )
        self.weights = list({id(leaf): leaf for leaf in leaves}.values())
        places = {id(leaf): place for place, leaf in enumerate(self.weights)}
        self._places = [places[id(leaf)] for leaf in leaves]

    @property
    def names(self) -> list[str]:
        return ["start", "admit", "prefill", *(f"decode {size}" for size in self._config.batch_buckets)]

    def __getitem__(self, name: str) -> Program:
        step, state, replicated = self._step, self.state, _integers()
        if name == "start":
            return self._program(
                name, lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state), (), state
            )
        if name == "admit":
            return self._program(name, step.admit, (state, _integers(1), self._requests(1)), state)
        run: Callable[..., Any]
        inputs: tuple[Any, ...]
        if name == "prefill":
            run, inputs = step.prefill, (_integers(1), *self._chunks(1), *self._prefill_inputs)
        else:
            size = int(name.removeprefix("decode "))
            rows = _integers(size), _integers(size, self._config.blocks_per_sequence)
            run, inputs = step.decode, (*rows, _integers(), self.grammar_bitmask(size, step.num_drafts + 1))
        return self._program(
            name,
            lambda weights, *rest: run(self._unflatten(weights), *rest),
            (self.weights, state, *inputs),
            (state, replicated),
        )

    def _program(
        self, name: str, run: Callable[..., Any], arguments: tuple[Any, ...], results: Any
    ) -> Program:
        def function(*arguments: Any) -> Any:
            return run(*arguments)

        function.__name__ = NAME_PREFIX + name.replace(" ", "_")
        return Program(function, arguments, self._step.target.mesh, results)

    def _unflatten(self, weights: list[Any]) -> Weights:
        return jax.tree.unflatten(self._structure, [weights[place] for place in self._places])

    def grammar_bitmask(self, num_reqs: int, num_positions: int) -> jax.ShapeDtypeStruct:
        return _integers(num_reqs, num_positions, bitmask_words(self._step.target.vocab_size))

    @property
    def _prefill_inputs(self) -> tuple[Any, dict[str, ExtraInput]]:
        chunk = (1, self._config.prefill_chunk_size)
        return self.grammar_bitmask(1, 1), {
            name: ExtraInput(jax.ShapeDtypeStruct((*chunk, *token.shape), token.dtype), _booleans(1))  # type: ignore[arg-type]
            for name, token in self._step.target.extra_inputs.items()
        }

    def _chunks(self, count: int) -> tuple[Any, Chunk]:
        return _integers(count, self._config.blocks_per_sequence), Chunk(*[_integers(count)] * 3)

    def _requests(self, count: int) -> Request:
        return Request(
            token_ids=_integers(count, self._config.max_model_len),
            length=_integers(count),
            meta=metadata_shape(count, self._step.target.vocab_size, self._config.request_capacities),
        )

    @functools.cached_property
    @usual_numerics()
    def state(self) -> State:
        step, count = self._step, self._config.max_num_seqs
        cache_size = (self._config.pool_size, self._config.block_size)
        state = State(
            Slots(self._requests(count), _booleans(count), Drafts(_integers(count, step.num_drafts))),
            step.target.cache_shape(*cache_size),
            step.proposer.cache_shape(*cache_size) if step.proposer and step.num_drafts else (),
        )
        if self._config.method == "coupled":
            return state
        # Whether drafts come with logits is the proposer's choice, which shows in what it returns.
        weights = self._unflatten(self.weights)
        after, _ = jax.eval_shape(step.prefill_rows, weights, state, *self._chunks(count), None, {})
        return state._replace(
            slots=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), after.slots)
        )
