"""How many bundles a TPU core needs for a run of Mosaic operations that has no branch in it.

Each operation is split into one instruction for each vector register that it fills. Equal instructions are
merged and unused ones dropped. The rest are issued in order, each as soon as its operands have arrived and
its unit has a free slot.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from scripts.tpu_estimate.mosaic import Op, Value

# A v5e's slots in one bundle.
_SLOTS = {"vector": 4, "exponential": 1, "load": 3, "store": 1, "lanes": 2, "extract": 1, "scalar": 2}
_VIEWS = ("vector.shape_cast", "tpu.bitcast", "tpu.assume_multiple", "arith.index_cast")
_FREE = ("arith.constant", "tpu.iota", "tpu.memref_slice", "tpu.memref_squeeze", "tpu.sem_alloc")
_EFFECTS = ("tpu.enqueue_dma", "tpu.wait_dma2")
# The vector instructions that an operation takes, where that is not one.
_STEPS = {"math.exp": 2, "math.log": 2, "arith.divf": 4, "arith.divsi": 20, "arith.remsi": 20}
# The bundles until a unit's result can be used. Like the compiler's schedule, this leaves out stalls.
_LATENCY = {"lanes": 5, "extract": 15, "exponential": 8, "load": 2, "store": 4}
_READY = -1  # stands for a value that no instruction of this run makes


class _Instruction(NamedTuple):
    unit: str
    operands: tuple[int, ...]
    label: Any  # equal instructions have equal labels


def count_bundles(ops: list[Op], is_used_later: set[int]) -> int:
    run, is_used, live = _Run(), set(is_used_later), []
    for op in reversed(ops):  # Pallas puts a load before every store, which nothing uses
        if not op.results or any(value.number in is_used for value in op.results):
            is_used.update(value.number for value in op.operands)
            live.append(op)
    for op in reversed(live):
        run.add(op)
    results = [x for number in is_used_later & run.registers.keys() for x in run.registers[number].flat]
    arrives, taken, first_free = {_READY: 0}, Counter[tuple[str, int]](), Counter[str]()
    for index in run.needed_by([*results, *run.effects]):
        unit, operands, _ = run.instructions[index]
        cycle = max([first_free[unit], *(arrives[operand] for operand in operands)])
        while taken[unit, cycle] == _SLOTS[unit]:
            cycle += 1
        taken[unit, cycle] += 1
        while taken[unit, first_free[unit]] == _SLOTS[unit]:
            first_free[unit] += 1
        arrives[index] = cycle + _LATENCY.get(unit, 1)
    return max(arrives.values())


class _Run:
    def __init__(self) -> None:
        self.instructions: list[_Instruction] = []
        self.indices: dict[_Instruction, int] = {}
        self.registers: dict[int, np.ndarray] = {}  # by value: the instruction that fills each of its tiles
        self.effects: list[int] = []
        # The compiler cannot tell computed addresses apart, so a memref's loads and stores keep their order.
        self.last_stores: dict[int, int] = {}
        self.loads: dict[int, list[int]] = defaultdict(list)

    def needed_by(self, roots: Iterable[int]) -> list[int]:
        needed = set(roots)
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].operands)
        return sorted(index for index in needed if index >= 0 and self.instructions[index].unit)

    def emit(self, unit: str, label: Any, *operands: int) -> int:
        real = tuple(x if self.instructions[x].unit else _READY for x in operands)
        key = _Instruction(unit, operands, label)
        if key not in self.indices:
            self.indices[key] = len(self.instructions)
            self.instructions.append(key._replace(operands=real))
        return self.indices[key]

    def given(self, value: Value, label: Any) -> np.ndarray:
        """Returns tiles that cost nothing."""
        tiles = [self.emit("", (label, i)) for i in range(math.prod(value.tiles))]
        return np.reshape(tiles, value.tiles)

    def tiles_of(self, value: Value) -> np.ndarray:
        if value.number not in self.registers:
            self.registers[value.number] = self.given(value, value.number)
        return self.registers[value.number]

    def each(self, unit: str, label: Any, *operands: np.ndarray) -> np.ndarray:
        return np.vectorize(functools.partial(self.emit, unit, label), otypes=[int])(*operands)

    def add(self, op: Op) -> None:
        label = (op.name, *op.attributes.values())
        inputs = [self.tiles_of(x) for x in op.operands if x.kind != "memref"]
        if op.name in _EFFECTS:
            self.effects.append(self.emit("scalar", len(self.effects)))
        elif op.name in ("tpu.vector_store", "tpu.strided_store"):
            memref = op.operands[1].number
            after = [int(x.flat[0]) for x in inputs[1:]] + self.loads[memref][-2:]
            for tile in inputs[0].flat[:: 2 if op.operands[0].element == "bf16" else 1]:
                self.effects.append(self.emit("store", len(self.effects), tile, *after))
            self.last_stores[memref] = self.effects[-1]
        elif op.name in _FREE:
            if op.results[0].kind != "memref":
                self.registers[op.results[0].number] = self.given(op.results[0], label)
        elif op.results:
            tiles = self._result(op, inputs, label)
            shape = op.results[0].tiles
            if tiles.size == math.prod(shape):
                tiles = tiles.reshape(shape)
            elif tiles.size > math.prod(shape):  # one long row, folded into the sublanes of a tile
                tiles = functools.reduce(
                    functools.partial(self.each, "vector", label), tiles.reshape(-1, *shape)
                )
            elif op.name not in _VIEWS:  # a cast that would move data is undone by the next one
                tiles = np.broadcast_to(tiles, shape)
            self.registers[op.results[0].number] = tiles

    def _result(self, op: Op, inputs: list[np.ndarray], label: Any) -> np.ndarray:
        result = op.results[0]
        if op.name in _VIEWS:
            return inputs[0]
        if op.name in ("vector.load", "tpu.strided_load", "memref.load"):
            memref = op.operands[0].number
            after = [int(x.flat[0]) for x in inputs] + [x for x in [self.last_stores.get(memref)] if x]
            per_load = 2 if result.element == "bf16" else 1
            places = range(math.prod(result.tiles))
            loads = [self.emit("load", (memref, i // per_load), *after) for i in places]
            self.loads[memref] += loads
            return np.array(loads)
        if op.name == "vector.broadcast":
            source = op.operands[0]
            if not source.kind:
                is_constant = not self.instructions[inputs[0].flat[0]].unit
                return inputs[0] if is_constant else self.each("vector", "splat", inputs[0])
            is_reduced = self.instructions[inputs[0].flat[0]].label == "reduce"
            is_column = source.shape[-1] == 1 < result.shape[-1] and not is_reduced
            return self.each("lanes", label, inputs[0]) if is_column else inputs[0]
        if op.name == "vector.extract_strided_slice":
            return self._slice(op, inputs[0], label)
        if op.name == "tpu.concatenate":
            return np.concatenate(inputs, axis=op.integers("dimension")[0])
        if op.name == "vector.multi_reduction":
            return self._reduce(op, inputs[0])
        if op.name == "vector.extract":
            return self.each("extract", label, inputs[0])
        if op.name == "tpu.dynamic_gather":
            return self.each("lanes", label, *inputs)
        if not result.kind:
            return self.each("scalar", label, *inputs)
        if op.name in ("math.exp2", "math.exp", "math.log"):
            inputs = [self.each("exponential", label, *inputs)]
        elif op.name == "arith.divf":
            inputs[1] = self.each("exponential", "reciprocal", inputs[1])
        elif not op.name.startswith(("arith.", "math.")):
            raise ValueError(f"{op.name} has no count.")
        tiles = self.each("vector", label, *inputs)
        for step in range(1, _STEPS.get(op.name, 1)):
            tiles = self.each("vector", step, tiles)
        return tiles

    def _slice(self, op: Op, tiles: np.ndarray, label: Any) -> np.ndarray:
        starts, steps = op.integers("offsets"), (*[1] * (tiles.ndim - 2), 8, 128)
        starts += [0] * (tiles.ndim - len(starts))
        firsts = [start // step for start, step in zip(starts, steps, strict=True)]
        part = tiles[tuple(slice(a, a + n) for a, n in zip(firsts, op.results[0].tiles, strict=True))]
        return self.each("vector", label, part) if starts[-2] % 8 or starts[-1] % 128 else part

    def _reduce(self, op: Op, tiles: np.ndarray) -> np.ndarray:
        rank, label = tiles.ndim, op.attributes["kind"]
        for axis in op.integers("reduction_dims"):
            parts = np.split(tiles, tiles.shape[axis], axis)
            tiles = functools.reduce(functools.partial(self.each, "vector", label), parts)
            if axis == rank - 2:
                for step in range(6):  # three rotations, each with an operation after it
                    tiles = self.each("vector", (label, step), tiles)
            elif axis == rank - 1:
                tiles = self.each("lanes", "reduce", tiles)
        return tiles
