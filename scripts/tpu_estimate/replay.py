"""Follows a kernel's control flow over its grid, to count how often each run of operations executes."""

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from scripts.tpu_estimate.bundles import count_bundles
from scripts.tpu_estimate.decisions import Decisions, tag_of_fraction
from scripts.tpu_estimate.mosaic import Block, Kernel, Op

BUNDLES_PER_MICROSECOND, HBM_BYTES_PER_MICROSECOND = 1.5e3, 820e3  # of a v5e
# `calibrate` fits these two: how much longer a real schedule is, with its spills and branches, and the
# bundles of XLA's code around the kernel.
SLACK, AROUND_KERNEL = 1.25, 1400
_COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_SCALAR_OPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("arith.extui", "arith.index_cast", "arith.fptosi", "tpu.assume_multiple"), int),
    **{f"arith.{name}i": getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.divsi": operator.floordiv,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.select": lambda condition, a, b: a if condition else b,
}


@dataclasses.dataclass(eq=False)
class _Run:
    """Operations up to the next branch, loop or end of a block."""

    ops: list[Op]
    end: Op
    results: set[int]  # the values that other runs use
    place: str

    @functools.cached_property
    def steering(self) -> list[Op]:
        """The copies from HBM, and the operations on scalars, which branches and loops may depend on."""
        return [x for x in self.ops if x.name == "tpu.enqueue_dma" or any(not y.kind for y in x.results)]

    @functools.cached_property
    def bundles(self) -> int:
        return count_bundles(self.ops, self.results)


@dataclasses.dataclass
class Work:
    """What one call of a program does in its kernels."""

    runs: Counter[_Run] = dataclasses.field(default_factory=Counter)
    hbm_bytes: int = 0

    @property
    def bundles(self) -> int:
        return sum(run.bundles * times for run, times in self.runs.items())

    def profile(self) -> Counter[str]:
        """Returns the bundles by the line of the loop or branch that they are in."""
        bundles = Counter[str]()
        for run, times in self.runs.items():
            bundles[run.place or "other"] += run.bundles * times
        return bundles

    @property
    def microseconds(self) -> float:
        return float(microseconds(self.bundles, self.hbm_bytes))


def microseconds(bundles: Any, hbm_bytes: Any, slack: Any = SLACK, around: Any = AROUND_KERNEL) -> Any:
    """Reading overlaps computing, so the longer of the two counts."""
    computing = (slack * bundles + around) / BUNDLES_PER_MICROSECOND
    return np.maximum(computing, hbm_bytes / HBM_BYTES_PER_MICROSECOND)


class Replay:
    def __init__(self, kernels: list[Kernel]) -> None:
        self._kernels = [(kernel, set(map(_tag, kernel.function.walk()))) for kernel in kernels]
        self._runs: dict[int, list[_Run]] = {}  # by the block's identity
        for kernel in kernels:
            self._split(kernel.function)

    def count(self, decisions: Decisions, *, may_drop: bool = False) -> Work:
        """Uses up `decisions`. A kernel is launched for as long as some of its own are left.

        With `may_drop`, the others are of branches whose results are unused, which the lowering drops.
        """
        work = Work()
        for kernel, tags in self._kernels:
            while any(decisions.get(tag) for tag in tags):
                self._launch(kernel, decisions, work)
        if not work.runs or (any(decisions.values()) and not may_drop):
            raise RuntimeError("The lowered kernels made fewer decisions than the interpreted ones.")
        return work

    def _split(self, function: Op) -> None:
        uses = Counter(value.number for op in function.walk() for value in op.operands)
        for place, block in ((op.place, block) for op in function.walk() for block in op.blocks):
            runs, ops = self._runs.setdefault(id(block), []), []
            for op in block.ops:
                if not op.blocks and op is not block.ops[-1]:
                    ops.append(op)
                    continue
                own_uses = Counter(value.number for x in ops for value in x.operands)
                results = {y.number for x in ops for y in x.results if uses[y.number] > own_uses[y.number]}
                runs.append(_Run(ops, op, results, place))
                ops = []

    def _launch(self, kernel: Kernel, decisions: Decisions, work: Work) -> None:
        function, scalars = kernel.function, dict[int, Any]()
        grid = function.integers("iteration_bounds")
        windows = function.blocks[0].arguments[len(grid) :]
        for array, window in zip(kernel.arrays, windows, strict=False):
            if window.space == "vmem":
                work.hbm_bytes += min(array.num_bytes, window.num_bytes * math.prod(grid))

        def execute(block: Block, arguments: Any) -> list[Any]:
            scalars.update(zip((value.number for value in block.arguments), arguments, strict=False))
            for run in self._runs[id(block)]:
                work.runs[run] += 1
                for op in run.steering:
                    if op.results:
                        scalars[op.results[0].number] = _evaluate(op, scalars, decisions)
                    else:
                        work.hbm_bytes += op.operands[0].num_bytes
                values = [scalars.get(value.number) for value in run.end.operands]
                if run.end.blocks:
                    results = _follow(run.end, values, execute)
                    scalars.update(zip((value.number for value in run.end.results), results, strict=True))
            return values

        for place in itertools.product(*map(range, grid)):
            execute(function.blocks[0], place)


def _follow(op: Op, values: list[Any], execute: Callable[[Block, Any], list[Any]]) -> list[Any]:
    if op.name == "scf.for":
        start, stop, step, *carry = values
        for index in range(start, stop, step):
            carry = execute(op.blocks[0], [index, *carry])
        return carry
    if op.name == "scf.while":
        while _known((tested := execute(op.blocks[0], values))[0]):
            values = execute(op.blocks[1], tested[1:])
        return tested[1:]
    taken = op.blocks[int(op.name == "scf.if" and not _known(values[0])) :]
    return execute(taken[0], []) if taken else []


def _known(condition: int | None) -> int:
    if condition is None:
        raise RuntimeError("A kernel branches on its data, but not through `block.any_row`.")
    return condition


def _tag(op: Op) -> int:
    """Returns 0 unless the operation is a fraction that `decisions` put in."""
    is_scalar_float = op.name == "arith.constant" and op.results[0][1:4] == ("", (), "f32")
    number = is_scalar_float and re.fullmatch(r"(\d[\d.eE+-]*) : f32", op.attributes["value"])
    return tag_of_fraction(float(number[1])) if number and 0 < float(number[1]) < 1 else 0


def _evaluate(op: Op, scalars: dict[int, Any], decisions: Decisions) -> Any:
    """Returns None for what depends on the data, and for a float its tag's decisions."""
    if op.name == "arith.constant":
        if op.results[0].element == "f32":
            return decisions.get(_tag(op))
        return (op.integers("value") or [op.attributes["value"] == "true"])[0]
    values = [scalars.get(value.number) for value in op.operands]
    if op.name in ("arith.cmpf", "arith.addf") and values[1] is not None:
        if not values[1]:
            raise RuntimeError("The lowered kernels made more decisions than the interpreted ones.")
        return values[1].popleft()
    if None in values:
        return None
    if op.name == "arith.cmpi":
        return int(_COMPARISONS[op.integers("predicate")[0]](*values))
    return _SCALAR_OPS[op.name](*values) if op.name in _SCALAR_OPS else None
