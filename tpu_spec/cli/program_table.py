"""Prints what each program took to compile, and what it needs of a chip's memory."""

from collections.abc import Sequence

from tpu_spec.compilation.precompile import CompiledProgram


def print_table(programs: Sequence[CompiledProgram]) -> None:
    print(f"{'program':<24}{'seconds':>9}{'temporaries':>13}{'memory':>11}")
    for name, seconds, temporary, total in programs:
        print(f"{name:<24}{seconds:>9.1f}{format_size(temporary):>13}{format_size(total):>11}")
    print()


def format_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
