"""Prints what each program took to compile, and whether the programs fit a slice's chips."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tpu_spec.compilation import topology
from tpu_spec.compilation.precompile import CompiledProgram, compile_each
from tpu_spec.models.parallel import num_chips
from tpu_spec.runtime.programs import Program, Programs, mesh_sharding


class Deployment:
    """The checks print their verdict, and return whether it is good."""

    def __init__(self, name: str, chips: Sequence[Any], mesh: jax.sharding.Mesh | None) -> None:
        self._chip, self._mesh, self._capacity = chips[0], mesh, topology.hbm_bytes(chips[0])
        self._where = f"{num_chips(mesh)} of the {len(chips)} devices of {name}"

    def check_engine(self, programs: Programs) -> bool:
        with topology.compiling_for(self._chip, self._mesh):  # the state's shapes may come from a trace
            weights, state = _bytes_per_chip(programs.weights), _bytes_per_chip(programs.state)
        print(f"Each device holds {_format_size(weights)} of weights, and {_format_size(state)} of cache.")
        if weights + state > self._capacity:
            return self._refuse(f"each needs at least {self._against_capacity(weights + state)}")
        return self.check({name: programs[name] for name in programs.names})

    def check(self, programs: Mapping[str, Program]) -> bool:
        try:
            with topology.compiling_for(self._chip, self._mesh) as sharding:
                compiled = compile_each([*programs], lambda name: programs[name].compile(sharding))
        except jax.errors.JaxRuntimeError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            if reason.startswith("RESOURCE_EXHAUSTED") and "hbm" in reason.lower():
                return self._refuse(reason)
            raise ValueError(f"It does not compile for {self._where}: {reason}.") from None
        print_table(compiled)
        need = max(program.total_bytes for program in compiled)
        if need > self._capacity:
            return self._refuse(f"each needs {self._against_capacity(need)}")
        print(f"It compiles and fits {self._where}: each needs {self._against_capacity(need)}.")
        return True

    def _against_capacity(self, need: int) -> str:
        return f"{_format_size(need)}, and has {_format_size(self._capacity)}"

    def _refuse(self, reason: str) -> bool:
        print(f"It does not fit {self._where}: {reason}.")
        print("Raise --tensor-parallel-size, or lower --num-blocks, --max-num-seqs or --max-model-len.")
        return False


def _bytes_per_chip(arrays: Any) -> int:
    def part(array: Any) -> Sequence[int]:
        return sharding.shard_shape(array.shape) if (sharding := mesh_sharding(array)) else array.shape

    return sum(math.prod(part(array)) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def print_table(programs: Sequence[CompiledProgram]) -> None:
    print(f"{'program':<24}{'seconds':>9}{'temporaries':>13}{'memory':>11}")
    for name, seconds, temporary, total in programs:
        print(f"{name:<24}{seconds:>9.1f}{_format_size(temporary):>13}{_format_size(total):>11}")
    print()


def _format_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
