"""Counts what `sample` exchanges between chips, in the program that it hands to the compiler.

Usage: python scripts/benchmarks/collectives.py [DATAxMODEL ...], for example 1x8
"""

import functools
import math
import sys
from collections.abc import Iterator

import jax
import jax.extend
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from tpu_spec import Capacities, sample
from tpu_spec.metadata.sampling_metadata import metadata_shape

BATCH, VOCAB = 128, 151_936
MESHES = ["1x4", "1x8", "2x4", "8x8", "1x64"]
_COLLECTIVES = {"all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter"}


def collectives(mesh: Mesh | AbstractMesh, batch: int = BATCH) -> list[int]:
    """Returns the bytes of each collective's result on one chip."""
    program = jax.make_jaxpr(functools.partial(sample, mesh=mesh, vocab_axis="model", implementation="xla"))(
        jax.ShapeDtypeStruct((batch, VOCAB), jnp.bfloat16), metadata_shape(batch, VOCAB, Capacities())
    )
    return list(_walk(program.jaxpr))


def _walk(program: jax.extend.core.Jaxpr) -> Iterator[int]:
    for equation in program.eqns:
        if equation.primitive.name in _COLLECTIVES:
            yield sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in equation.outvars)
        for part in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _walk(part)


def gathered_bytes(shape: tuple[int, int]) -> int:
    return BATCH // shape[0] * VOCAB * 2


def main() -> None:
    print("| Mesh | Gathered logits | Received |")
    for argument in sys.argv[1:] or MESHES:
        data, model = map(int, argument.split("x"))
        sizes, whole = (
            collectives(AbstractMesh((data, model), ("data", "model"))),
            gathered_bytes((data, model)),
        )
        received = f"{sum(sizes) / 1e3:,.0f} kB ({sum(sizes) / whole:.1%}) in {len(sizes)}"
        print(f"| {argument} | {whole / 1e6:.1f} MB | {received} |")


if __name__ == "__main__":
    main()
