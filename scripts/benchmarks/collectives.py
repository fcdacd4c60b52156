"""Counts what `sample` exchanges between chips, in the program that it hands to the compiler.

Usage: python scripts/benchmarks/collectives.py [DATAxMODEL ...], for example 1x8
"""

import collections
import math
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from tpu_spec import Capacities, sample
from tpu_spec.metadata.sampling_metadata import metadata_shape

BATCH, VOCAB = 128, 151_936
MESHES = ["1x4", "1x8", "2x4", "8x8", "1x64"]
_COLLECTIVES = {"all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter"}


def collectives(mesh: Mesh | AbstractMesh, implementation: str) -> dict[str, list[int]]:
    """Returns the bytes of each collective's result on one chip: those run "once", and those in a "loop"."""

    def run(*arguments: Any) -> Any:
        return sample(*arguments, mesh=mesh, vocab_axis="model", implementation=implementation)

    program = jax.make_jaxpr(run)(
        jax.ShapeDtypeStruct((BATCH, VOCAB), jnp.bfloat16),
        metadata_shape(BATCH, VOCAB, Capacities()),
        jax.ShapeDtypeStruct((BATCH,), jnp.int32),
    )
    found = collections.defaultdict(list)
    for where, size in _walk(program.jaxpr, "once"):
        found[where].append(size)
    return found


def _walk(program: jax.extend.core.Jaxpr, where: str) -> Iterator[tuple[str, int]]:
    for equation in program.eqns:
        name, inner = equation.primitive.name, list(jax.extend.core.jaxprs_in_params(equation.params))
        if name in _COLLECTIVES:
            yield where, sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in equation.outvars)
        # Of a branch for each platform, one is compiled.
        for part in inner[:1] if equation.params.get("branches_platforms") else inner:
            yield from _walk(part, "loop" if name in ("while", "scan") else where)


def gathered_bytes(shape: tuple[int, int]) -> int:
    return BATCH // shape[0] * VOCAB * 2


def main() -> None:
    print("| Mesh | Gathered logits | Pallas | XLA | XLA, each trip of fallback rows |")
    for argument in sys.argv[1:] or MESHES:
        data, model = map(int, argument.split("x"))
        mesh, whole = AbstractMesh((data, model), ("data", "model")), gathered_bytes((data, model))
        pallas, xla = (collectives(mesh, name) for name in ("pallas", "xla"))
        cells = [
            f"{sum(sizes) / 1e3:,.0f} kB ({sum(sizes) / whole:.1%}) in {len(sizes)}"
            for sizes in (pallas["once"], xla["once"], xla["loop"])
        ]
        print(f"| {argument} | {whole / 1e6:.1f} MB |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
