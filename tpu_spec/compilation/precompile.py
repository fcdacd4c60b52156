"""Compiles a list of programs, and notes the time and memory of each."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tqdm


class CompiledProgram(NamedTuple):
    name: str
    seconds: float
    temporary_bytes: int  # on each chip, like the next
    total_bytes: int  # with the arguments, the results and the code


def compile_each(
    names: Sequence[str], compile_one: Callable[[str], Any], *, progress: bool = True
) -> list[CompiledProgram]:
    """`compile_one` returns an object with `memory_analysis`."""
    programs = []
    is_hidden = None if progress else True  # None shows it only on a terminal
    with tqdm.tqdm(names, "Compiling", unit="program", leave=False, disable=is_hidden) as bar:
        for name in bar:
            bar.set_postfix_str(name)
            started = time.perf_counter()
            memory = compile_one(name).memory_analysis()
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            lasting = memory.argument_size_in_bytes + results + memory.generated_code_size_in_bytes
            temporary = memory.temp_size_in_bytes
            programs.append(
                CompiledProgram(name, time.perf_counter() - started, temporary, lasting + temporary)
            )
    return programs
