"""The programs that an engine needs, and their argument shapes. Compiling them takes no weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.metadata.layout import bitmask_words
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.models.interface import ExtraInput
from tpu_spec.proposers.drafts import Drafts
from tpu_spec.runtime.fused_step import Chunk, FusedStep, Request, Slots, State, Weights


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # pytrees of `jax.ShapeDtypeStruct`

    def compile(self, sharding: jax.sharding.Sharding | None = None) -> jax.stages.Compiled:
        """Compiles for the default device, or for the one that `sharding` names."""
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self.arguments
        )
        donated = [index for index, argument in enumerate(arguments) if isinstance(argument, State)]
        return jax.jit(self.function, donate_argnums=donated).lower(*arguments).compile()


def _integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _booleans(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.bool_)


class Programs:
    """One program to start, one to admit, one to prefill, and one to decode for each batch bucket."""

    def __init__(self, step: FusedStep) -> None:
        self._step = step
        self._config = step.config
        self.weights = Weights(step.target.params, step.proposer.params if step.proposer else ())

    @property
    def names(self) -> list[str]:
        return ["start", "admit", "prefill", *(f"decode {size}" for size in self._config.batch_buckets)]

    def __getitem__(self, name: str) -> Program:
        step, state = self._step, self._state
        if name == "start":
            return Program(lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state), ())
        if name == "admit":
            return Program(step.admit, (state, _integers(1), self._requests(1)))
        if name == "prefill":
            return Program(
                step.prefill, (self.weights, state, _integers(1), *self._chunks(1), *self._prefill_inputs)
            )
        size = int(name.removeprefix("decode "))
        bitmask = self.grammar_bitmask(size, step.num_drafts + 1)
        rows = _integers(size), _integers(size, self._config.blocks_per_sequence)
        return Program(step.decode, (self.weights, state, *rows, _integers(), bitmask))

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
    def _state(self) -> State:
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
        return jax.eval_shape(step.prefill_rows, self.weights, state, *self._chunks(count), None, {})[0]
