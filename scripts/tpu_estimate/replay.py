"""Runs a schedule's scalar instructions, to count the bundles executed and the HBM bytes moved.

With every input unknown, that resolves all static grids, loops and DMAs. The Pallas kernels' other branches
follow recorded decisions.
"""

import dataclasses
import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from scripts.tpu_estimate.decisions import Decisions
from scripts.tpu_estimate.schedule import TOP_LEVEL, Op, Schedule


class Speed(NamedTuple):
    """Per microsecond."""

    bundles: float
    hbm_bytes: float


SPEEDS = {"v5e": Speed(1.5e3, 820e3), "v6e": Speed(1.75e3, 1640e3)}  # the v6e's clock is assumed
_DELAY_SLOTS, _GRANULE_BYTES, _WORD, _MAX_BUNDLES = 4, 32, 0xFFFFFFFF, 200_000_000
_SCALAR_OPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("smov", "pmov", "sld", "sst"), int),
    **{f"s{name}": getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    **{f"scmp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "smin": min,
    "smax": max,
    "sand": operator.and_,
    "sor": operator.or_,
    "sshll": lambda a, b: a << min(b, 32),
    "sshrl": operator.rshift,
    "sshra": lambda a, b: a >> (b & _WORD),
    "pneg": operator.not_,
    "por": operator.or_,
    "pnand": lambda a, b: 1 - (a & b),
}

Value = int | None  # None depends on the inputs


@dataclasses.dataclass
class Cost:
    """What one run of a program takes."""

    visits: dict[str, Counter[int]] = dataclasses.field(default_factory=lambda: defaultdict(Counter))
    hbm_bytes: Counter[str] = dataclasses.field(default_factory=Counter)  # by kernel, like `visits`
    # XLA's own branches are not recorded. Its regions count as taken, and its loops as making one trip.
    ran_xla_fallback: bool = False

    @property
    def bundles(self) -> int:
        return sum(visits.total() for visits in self.visits.values())

    def microseconds(self, chip: str) -> float:
        return max(self.bundles / SPEEDS[chip].bundles, self.hbm_bytes.total() / SPEEDS[chip].hbm_bytes)

    def serial_microseconds(self, chip: str) -> float:
        """Returns the time if no kernel's reads overlap another kernel's work."""
        speed = SPEEDS[chip]
        return sum(
            max(visits.total() / speed.bundles, self.hbm_bytes[name] / speed.hbm_bytes)
            for name, visits in self.visits.items()
        )


def replay(schedule: Schedule, decisions: Decisions | None) -> Cost:
    """Uses up `decisions`. Without them every region is taken, and every data-dependent loop runs once."""
    run = _Run(schedule, decisions)
    run.call(TOP_LEVEL)
    if decisions and any(decisions.values()):
        raise RuntimeError("The compiled kernels made fewer decisions than the interpreted ones.")
    # The fallback ends in a second Pallas kernel.
    run.cost.ran_xla_fallback = sum(bool(run.tags[name]) for name in run.cost.visits) > 1
    return run.cost


class _Run:
    def __init__(self, schedule: Schedule, decisions: Decisions | None) -> None:
        self.schedule, self.decisions, self.cost = schedule, decisions, Cost()
        self.num_bundles = 0
        self.tags = {
            name: {int(op.args[0]) for ops in kernel.bundles for op in ops if op.code == "decide"}
            for name, kernel in schedule.items()
        }

    def call(self, name: str) -> None:
        kernel, visits = self.schedule[name], self.cost.visits[name]
        registers: dict[str, Value] = {}
        assumed: dict[str, int] = {}  # a guessed predicate, fixed until its branch's delay slots end
        unsized: set[str] = set()  # DMAs, by sync flag, whose size shows only where they are awaited

        def read(arg: str) -> Value:
            if arg[0] == "!":
                return None if (value := read(arg[1:])) is None else 1 - value
            return int(arg) & _WORD if arg[0] in "-0123456789" else assumed.get(arg, registers.get(arg))

        at, last_slot, target = 0, -1, None
        while at < len(kernel.bundles):
            for op in (op for op in kernel.bundles[at] if op.code == "sbr"):
                start = kernel.region_starts.get(op.args[0], len(kernel.bundles) - 1)  # the exit has no label
                last_slot = at + _DELAY_SLOTS
                if (jumps := read(op.guard) if op.guard else 1) is None:
                    jumps = self._runs(kernel.bundles[min(at, start) : max(at, start)], start <= at)
                    jumps = jumps if start <= at else not jumps
                    assumed[op.guard.lstrip("!")] = int(jumps != (op.guard[0] == "!"))
                target = start if jumps else None
            writes: dict[str, Value] = {}
            for op in kernel.bundles[at]:
                if op.code == "sbr" or (is_enabled := read(op.guard) if op.guard else 1) == 0:
                    continue
                if op.code == "call":
                    self.call(op.args[0])
                elif op.code == "decide":
                    writes[op.dest] = self._decide(int(op.args[0]))
                elif op.code not in ("dma", "wait"):
                    writes[op.dest] = _evaluate(op, [read(arg) for arg in op.args]) if is_enabled else None
                elif op.code == "dma" or (op.dest and op.dest in unsized):
                    granules = read(op.args[0])
                    self.cost.hbm_bytes[name] += (granules or 0) * _GRANULE_BYTES
                    (unsized.add if granules is None else unsized.discard)(op.dest)
            registers.update(writes)
            for register in [register for register in assumed if register in writes or at == last_slot]:
                del assumed[register]
            visits[at] += 1
            self.num_bundles += 1
            if self.num_bundles > _MAX_BUNDLES:
                raise RuntimeError(f"{name} is still running after {_MAX_BUNDLES:,} bundles.")
            at, last_slot = (target, -1) if at == last_slot and target is not None else (at + 1, last_slot)
        if unsized and self.decisions is not None:
            warnings.warn(f"{name} moves an amount of data that is not counted.", stacklevel=1)

    def _decide(self, tag: int) -> Value:
        if self.decisions is None:
            return None
        if not self.decisions.get(tag):
            raise RuntimeError("The compiled kernels made more decisions than the interpreted ones.")
        return int(self.decisions[tag].popleft())

    def _runs(self, bundles: list[list[Op]], is_repeat: bool) -> bool:
        """Says whether XLA runs these bundles. If they call a Pallas kernel, its record tells."""
        callees = [op.args[0] for ops in bundles for op in ops if op.code == "call"]
        if not callees or self.decisions is None:
            return not is_repeat
        if tags := [tag for name in callees for tag in self.tags[name]]:
            return any(self.decisions.get(tag) for tag in tags)
        # Before the first Pallas kernel, XLA branches only to build masks, and no case has any.
        return not is_repeat and any(self.tags[name] for name in self.cost.visits)


def _evaluate(op: Op, values: list[Value]) -> Value:
    if op.code == "scalar_select" and len(values) == 3 and values[0] is not None:
        return values[1] if values[0] else values[2]
    if (op.code == "por" and 1 in values) or (op.code == "pnand" and 0 in values):
        return 1
    known = [value - (value >> 31 << 32) if op.is_signed else value for value in values if value is not None]
    if op.code not in _SCALAR_OPS or not known or len(known) < len(values):
        return None
    return int(_SCALAR_OPS[op.code](*known)) & _WORD
