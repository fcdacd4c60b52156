"""Compiles a function for a TPU, and reads the final schedule: the bundles of instructions of each kernel."""

import concurrent.futures
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from scripts.tpu_estimate import decisions
from tpu_spec.runtime import topology

TOP_LEVEL = "TLP"  # the program that calls every kernel
TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "tpu7x": "tpu7x:2x2x1",
}
_OPERAND = r"!?%[sp]\d+|#allocation\d+_spill|(?<![\w$#.])-?\d+(?![\w.])"
_GUARD, _FLAG = r"\((!?)%(p\d+)(?:, %\w+)?\)", r"\[(#allocation\d+)\]"


class Op(NamedTuple):
    """An instruction that moves control flow or HBM data. Operands are named by physical register."""

    code: str
    dest: str
    guard: str
    args: list[str]
    is_signed: bool = False


class Kernel(NamedTuple):
    bundles: list[list[Op]]
    region_starts: dict[str, int]


Schedule = dict[str, Kernel]


def compile_for(chip: str, function: Callable[..., Any], shapes: Any) -> jax.stages.Compiled:
    with topology.compiling_for(topology.describe_chips(TOPOLOGIES[chip])[0]) as sharding:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
        return jax.jit(function).lower(*shapes).compile()


def schedule_of(chip: str, function: Callable[..., Any], shapes: Any) -> Schedule:
    """Compiles in a new process, because libtpu reads its flags once. `function` must pickle."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        with concurrent.futures.ProcessPoolExecutor(1, mp_context=spawn) as pool:
            pool.submit(dump, chip, function, shapes, folder).result()
        return read_dump(Path(folder))


def dump(chip: str, function: Callable[..., Any], shapes: Any, folder: str) -> None:
    os.environ["LIBTPU_INIT_ARGS"] = (
        f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        " --xla_jf_dump_llo_pass_label_regex=^final_bundles$"
        " --xla_jf_hlo_deduplication_all_unique=true"  # or only one of several equal kernels is dumped
    )
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would dump nothing
    with decisions.tagging():
        compile_for(chip, function, shapes)


def read_dump(folder: Path) -> Schedule:
    pattern = re.compile(r"\d+-(.+)-\d+-final_bundles\.txt")
    paths = {match[1]: path for path in sorted(folder.iterdir()) if (match := pattern.fullmatch(path.name))}
    if TOP_LEVEL not in paths:
        raise RuntimeError("This version of libtpu wrote no schedule. The estimate needs jax[tpu]==0.11.2.")
    return {name: parse_kernel(path.read_text()) for name, path in paths.items()}


def parse_kernel(text: str) -> Kernel:
    lines = re.split(r"(?m)^ *(?:0x[0-9a-f]+|0) +(?:[A-Z]{2})?: *>* *\{", text)[1:]
    return Kernel(
        [[op for part in line.split(";;") if (op := _parse_op(part))] for line in lines],
        {
            region: index
            for index, line in enumerate(lines)
            for region in re.findall(r"Start(?:/End empty)? region (\d+)", line)
        },
    )


def _parse_op(text: str) -> Op | None:
    head = re.match(r"\s*%(?:[sp]\d+_([sp]\d+)|\d+) = ([\w.]+)(.*)", text, re.DOTALL)
    if not head or head[2] == "sphi":
        return None
    dest, opcode, rest = head[1] or "", head[2], head[3]
    code = opcode[:7] if opcode.startswith("scmp") and ".f32" not in opcode else opcode.split(".")[0]
    if code == "inlined_call":
        callee = re.search(r"/\* %(\S+) =", rest)
        return Op("call", dest, "", [callee[1]]) if callee else None
    rest = re.sub(r"%[sp]\d+_(?=[sp]\d)", "%", rest)
    size = re.search(r"size_in_granules=\*/%?(\w+)", rest)
    rest = re.sub(r"/\*.*?\*/", "", rest, flags=re.DOTALL)
    guard = "".join(found.groups()) if (found := re.search(_GUARD, rest)) else ""
    args = [arg.replace("%", "") for arg in re.findall(_OPERAND, re.sub(_GUARD, "", rest))]
    if code == "sbr":
        return Op(code, dest, guard, re.findall(r"\$region(\d+)", rest))
    if opcode.startswith("scmp.gt.f32") and (fraction := re.search(r", (0\.\d*[1-9]|[\d.]+e-\d+)", rest)):
        return Op("decide", dest, guard, [str(decisions.tag_of_fraction(float(fraction[1])))])
    if opcode == "dma.done.wait":
        return Op("wait", "".join(re.findall(_FLAG, rest)), guard, args[-1:])
    if code == "dma" and ("hbm" in opcode or "/*hbm=" in text):
        return Op("dma", "".join(re.findall(_FLAG, rest)[-1:]), guard, [size[1] if size else "?"])
    if code == "sst" and args and args[0].startswith("#"):
        dest = args.pop(0)
    elif (code == "sld" and "_spill" not in rest) or (code == "smov" and "[" in rest):
        args = ["?"]
    return Op(code, dest, guard, args, ".s32" in opcode) if dest else None
