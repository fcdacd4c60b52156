"""The programs behind `sample`, `verify` and `advance`, for a server that brings its own model."""

import functools
import types
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

from tpu_spec.metadata.buckets import padding_buckets
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, metadata_shape
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.programs import Program
from tpu_spec.sampler.api import sample, verify


def sampler_programs(vocab_size: int, dtype: Any, config: EngineConfig) -> dict[str, Program]:
    """Returns the calls of each batch bucket, by a name that gives their first argument's shape."""
    options: dict[str, Any] = {"logprobs_mode": config.logprobs_mode, "implementation": config.implementation}
    advance, programs = TPUSupportedSamplingMetadata.advance, {}

    def verify_drafts(*arguments: Any) -> Any:
        draft_logits = arguments[4] if len(arguments) > 4 else None
        return verify(*arguments[:4], draft_logits=draft_logits, method=config.method, **options)

    def logits(*leading: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading, vocab_size), dtype)

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    for rows in padding_buckets(config.max_num_seqs, smallest=config.min_batch_bucket):
        meta = metadata_shape(rows, vocab_size, config.request_capacities)
        arguments: tuple[Any, ...] = (logits(rows), meta, integers(rows))
        programs[f"sample {rows}x{vocab_size}"] = Program(functools.partial(sample, **options), arguments)
        programs[f"advance {rows}"] = Program(advance, (meta, integers(rows)))
        for width in filter(None, config.draft_widths()):
            arguments = (logits(rows, width + 1), integers(rows, width), meta, integers(rows))
            arguments += () if config.method == "coupled" else (logits(rows, width),)
            programs[f"verify {rows}x{width + 1}x{vocab_size}"] = Program(verify_drafts, arguments)
            programs[f"advance {rows}x{width + 1}"] = Program(advance, (meta, integers(rows, width + 1)))
    return programs


def compile_by_calling(program: Program) -> Any:
    """Calls the function bare, as its users do: under a `jax.jit` of ours it would be another cache entry.

    Returns an object with `memory_analysis`, like a compiled function.
    """
    arguments = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), program.arguments)
    backend = jax.extend.backend.get_backend()
    earlier = backend.live_executables()
    jax.block_until_ready(program.function(*arguments))
    memory = max(
        (new.get_compiled_memory_stats() for new in backend.live_executables() if new not in earlier),
        key=lambda stats: stats.argument_size_in_bytes,
    )
    return types.SimpleNamespace(memory_analysis=lambda: memory)
