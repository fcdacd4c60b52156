"""Times `sample` on a batch without penalties, masks, bias or logprobs, against XLA's bare draw."""

import argparse
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample
from tpu_spec.core.call import Call, Options
from tpu_spec.sampler.backends.batch import Batch
from tpu_spec.sampler.backends.xla.draw import draw

CALLS = 10


def in_a_loop(call: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Calls it as a decode loop would, so that the time holds no dispatch and each call needs the last."""

    def run(logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(
            0, CALLS, lambda _, positions: positions + call(logits, meta, positions), positions
        )

    return jax.jit(run)


@in_a_loop
def with_everything(logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array) -> jax.Array:
    return sample(logits, meta, positions, implementation="xla").token_ids


@in_a_loop
def bare(logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array) -> jax.Array:
    rows = Batch.of(Call(logits, meta, positions), Options(vocab_size=logits.shape[1])).rows
    return draw(logits, rows.params, logits.shape[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--vocab-size", type=int, default=151_936)
    arguments = parser.parse_args()
    for rows in arguments.batch_size:
        logits = 3 * jax.random.normal(jax.random.key(0), (rows, arguments.vocab_size), jnp.bfloat16)
        for fields in ({"temperature": 0}, {"top_p": 0.95}, {"top_k": 50, "top_p": 0.95}):
            params = [SamplingParams(**{"temperature": 0.8, **fields}, seed=seed) for seed in range(rows)]
            inputs = (
                logits,
                TPUSupportedSamplingMetadata.from_params(params, rows, arguments.vocab_size),
                jnp.arange(rows),
            )
            times = {with_everything: [], bare: []}
            for _ in range(9):  # in turns, so that both meet the same disturbances
                for function, seconds in times.items():
                    started = time.perf_counter()
                    jax.block_until_ready(function(*inputs))
                    seconds.append((time.perf_counter() - started) / CALLS)
            full, least = (statistics.median(seconds[1:]) for seconds in times.values())
            print(
                f"batch {rows}, {fields}: {full * 1e6:.0f} us, bare {least * 1e6:.0f} us, {full / least:.2f}x"
            )


if __name__ == "__main__":
    main()
