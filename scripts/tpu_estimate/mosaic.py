"""Lowers a function for a TPU with jaxlib alone, and reads its kernels as plain Python objects."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir
from jax.sharding import AbstractDevice, AbstractMesh

# JAX's name of each chip, and how many cores one device has.
CHIPS = {
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


class Value(NamedTuple):
    number: int
    kind: str  # "vector", "memref", "tensor", or "" for a scalar
    shape: tuple[int, ...]
    element: str
    space: str  # of a memref: "vmem", "hbm" and so on

    @property
    def num_bytes(self) -> int:
        bits = re.fullmatch(r"[a-z]+(\d+)", self.element)
        return math.prod(self.shape) * int(bits[1]) // 8 if bits else 0

    @property
    def tiles(self) -> tuple[int, ...]:
        """The shape in tiles of 8 x 128, each of which takes one vector register."""
        *leading, rows, columns = (1, 1, *self.shape)[-max(len(self.shape), 2) :]
        return (*leading, -(-rows // 8), -(-columns // 128))


class Block(NamedTuple):
    arguments: list[Value]
    ops: list["Op"]


class Op(NamedTuple):
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, str]
    blocks: list[Block]
    place: str  # of a branch or a loop: the line of the kernel that made it

    def integers(self, attribute: str) -> list[int]:
        return [int(word) for word in re.findall(r"(?<![\w])-?\d+", self.attributes[attribute])]

    def walk(self) -> Iterator["Op"]:
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()


class Kernel(NamedTuple):
    name: str
    function: Op
    arrays: list[Value]  # the launch's operands and results, in the order of the function's arguments
    vmem_limit: int | None
    body: str  # serialised


def lower(chip: str, function: Callable[..., Any], *shapes: Any) -> jax.stages.Lowered:
    device = AbstractDevice(*CHIPS[chip], "tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))


def kernels_of(lowered: jax.stages.Lowered) -> list[Kernel]:
    kernels = []

    def visit(op: Any) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call" and "kernel_name" in op.attributes:
            config = json.loads(op.attributes["backend_config"].value)
            limits = [scope["size"] for scope in config.get("scoped_memory_configs", ())]
            body = config["custom_call_config"]["body"]
            arrays = [_value(x, {}) for x in (*op.operands, *op.results)]
            name = op.attributes["kernel_name"].value
            kernels.append(Kernel(name, parse(body)[0], arrays, max(limits, default=None), body))
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return kernels


def parse(body: str) -> tuple[Op, int]:
    """Returns the kernel's function in a custom call's body, and the version that it is written in."""
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        tpu.register_dialect(context)
        module = _op(ir.Module.parse(base64.b64decode(body)).operation, {})
    (version,) = (module.integers(name)[0] for name in module.attributes if name.endswith("version"))
    return module.blocks[0].ops[0], version


def _op(op: Any, values: dict[Any, Value]) -> Op:
    blocks = [
        Block([_value(x, values) for x in block.arguments], [_op(x.operation, values) for x in block])
        for region in op.regions
        for block in region
    ]
    return Op(
        op.name.removeprefix("stable_mosaic."),
        [_value(x, values) for x in op.operands],
        [_value(x, values) for x in op.results],
        {name: str(op.attributes[name]) for name in op.attributes},
        blocks,
        _place(op) if blocks else "",
    )


def _place(op: Any) -> str:
    lines = re.findall(r'pallas_kernels/(\w+\.py)":(\d+)', str(op.location))
    return next((f"{name}:{line}" for name, line in lines if name not in ("block.py", "logits.py")), "")


def _value(value: Any, values: dict[Any, Value]) -> Value:
    if value not in values:
        text = str(value.type)
        shaped = re.match(r"(vector|memref|tensor)<((?:\d+x)*)([^,>]+)(?:.*memory_space<(\w+))?", text)
        kind, sizes, element, space = shaped.groups("") if shaped else ("", "", text, "")
        values[value] = Value(len(values), kind, tuple(map(int, sizes.split("x")[:-1])), element, space)
    return values[value]
