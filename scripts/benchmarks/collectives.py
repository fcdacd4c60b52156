"""Counts what `sample` exchanges between chips, in the program compiled for a TPU slice. It needs no TPU.

Usage: python scripts/benchmarks/collectives.py [TOPOLOGY,DATA,MODEL ...], for example v6e:2x4,1,8
"""

import collections
import math
import os
import re
import sys

# Before jax is imported: libtpu must compile for a TPU without looking for one.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec import Capacities, sample
from tpu_spec.metadata.sampling_metadata import metadata_shape

BATCH, VOCAB = 128, 151_936
SLICES = ["v6e:2x2,1,4", "v6e:2x4,1,8", "v6e:2x4,2,4", "v6e:8x8,8,8", "v6e:8x8,1,64"]
# For each batch, the most trips of the two searches together, and of the two loops over pages of logprobs.
TRIPS = {"temperature": (0, 0), "top-p": (5, 0), "top-k, top-p": (10, 0), "all, 5 logprobs": (18, 1)}
_COLLECTIVE = re.compile(
    r"= (.+?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(.*"
)


def collectives(topology: str, shape: tuple[int, int]) -> dict[str, list[int]]:
    """Returns the bytes of each collective's result on one chip, by the loop that it stands in."""
    mesh = Mesh(np.reshape(topologies.get_topology_desc(topology, "tpu").devices, shape), ("data", "model"))
    small = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec())),
        (metadata_shape(BATCH, VOCAB, Capacities()), jax.ShapeDtypeStruct((BATCH,), jnp.int32)),
    )
    split = NamedSharding(mesh, PartitionSpec("data", "model"))
    logits = jax.ShapeDtypeStruct((BATCH, VOCAB), jnp.bfloat16, sharding=split)
    program = jax.jit(lambda *arguments: sample(*arguments, mesh=mesh, vocab_axis="model"))
    found = collections.defaultdict(list)
    text = program.lower(logits, *small).compile().as_text()
    loop_bodies = set(re.findall(r"body=(%[\w.-]+)", text))
    for computation in text.split("\n\n"):
        # By the loop's other operations, because the compiler merges collectives and then drops their names.
        scopes = re.findall(r"/(search_round|page)/", computation)
        loop = scopes[0] if scopes and computation.split(" ")[0] in loop_bodies else "once"
        for result in _COLLECTIVE.findall(computation):
            arrays = re.findall(r"\b[a-z]+(\d+)\[([\d,]*)\]", result)
            sizes = (int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays)
            found[loop].append(sum(sizes))
    return found


def traffic(found: dict[str, list[int]], search_rounds: int, pages: int) -> tuple[int, int]:
    """Returns bytes and rounds. The two searches cost alike, and a round's collectives run side by side."""
    size = sum(found["once"]) + search_rounds * sum(found["search_round"]) // 2 + pages * sum(found["page"])
    return size, len(found["once"]) + search_rounds + pages * len(found["page"])


def gathered_bytes(shape: tuple[int, int]) -> int:
    return BATCH // shape[0] * VOCAB * 2


def main() -> None:
    print("| Slice | Mesh | Gathered logits |", " | ".join(TRIPS), "|")
    for argument in sys.argv[1:] or SLICES:
        topology, data, model = argument.split(",")
        shape = int(data), int(model)
        found, whole = collectives(topology, shape), gathered_bytes(shape)
        costs = (traffic(found, *trips) for trips in TRIPS.values())
        cells = [f"{size / 1e3:.0f} kB ({size / whole:.2%}), {rounds} rounds" for size, rounds in costs]
        print(f"| {topology} | {data}x{model} | {whole / 1e6:.1f} MB |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
