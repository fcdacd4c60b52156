"""Times each sampler on each task, and shows the timings as a table and as a plot."""

import functools
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from tpu_spec.bench import jax_timing
from tpu_spec.bench.sampler_tasks import (
    EAGER,
    EAGER_PEER,
    FLOOR,
    IN_JIT,
    OURS,
    ROLLOUT_CASES,
    VERIFY_BASELINE,
    Task,
)
from tpu_spec.bench.table import align
from tpu_spec.core.call import METHODS
from tpu_spec.sampler.backends.trials import describe

# The case that each of these adds work to.
_BASELINES = {"extras": "top-k", "bad-words": "top-k"} | dict.fromkeys(METHODS, VERIFY_BASELINE)
_BASELINES |= {name: baseline for name, (baseline, _, _) in ROLLOUT_CASES.items()}
_WITH_DISPATCH = (EAGER, IN_JIT, EAGER_PEER)


class Timing(NamedTuple):
    case: str
    batch_size: int
    microseconds: dict[str, float]  # per call, by sampler


def measure(tasks: Iterable[Task], implementation: str | None, mesh: Any) -> tuple[str, list[Timing]]:
    """Returns the device's name too."""
    if mesh is None and (device := _torch_cuda_device(implementation)):
        from tpu_spec.bench import cuda_timing

        contenders = cuda_timing.contenders
    else:
        device = ("" if mesh is None else f"{mesh.size} x ") + jax.local_devices()[0].device_kind
        contenders = functools.partial(jax_timing.contenders, mesh=mesh)
    timings = []
    for task in tasks:
        times = {}
        for name, seconds_per_call in contenders(task, implementation).items():
            try:
                times[name] = seconds_per_call() * 1e6
            except Exception as error:  # a peer of another version must not end the run
                if name.startswith(OURS):
                    raise
                tqdm.write(f"{name} is left out of {task.case}: {describe(error)}", file=sys.stderr)
        timings.append(Timing(task.case, task.batch_size, times))
    return device, timings


def _torch_cuda_device(implementation: str | None) -> str:
    """The peers on a GPU take torch tensors, so there every sampler is timed through torch."""
    is_wanted = implementation in (None, "triton") and all(map(importlib.util.find_spec, ("torch", "triton")))
    cuda = importlib.import_module("torch").cuda if is_wanted else None
    return cuda.get_device_name() if cuda and cuda.is_available() else ""


def format_table(timings: Sequence[Timing]) -> str:
    names = list(dict.fromkeys(name for timing in timings for name in timing.microseconds))
    ours = {(timing.case, timing.batch_size): timing.microseconds.get(OURS) for timing in timings}
    rows = [("case", "batch", *names, "x one read", "fastest rival / ours", "x its baseline")]
    for case, batch_size, times in timings:
        rivals = (time for name, time in times.items() if name not in (OURS, FLOOR, *_WITH_DISPATCH))
        rival = min(rivals, default=None)
        own, baseline = times.get(OURS), ours.get((_BASELINES.get(case, ""), batch_size))
        ratios = (_ratio(own, times.get(FLOOR)), _ratio(rival, own), _ratio(own, baseline))
        rows.append(
            (case, str(batch_size), *(f"{times[n]:,.1f}" if n in times else "" for n in names), *ratios)
        )
    return "\n".join(align(rows))


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}" if numerator and denominator else ""


def save_plot(timings: Sequence[Timing], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # optional

    cases = list(dict.fromkeys(timing.case for timing in timings))
    names = list(dict.fromkeys(name for timing in timings for name in timing.microseconds))
    names = [name for name in names if name not in _WITH_DISPATCH]
    num_rows, num_columns = -(-len(cases) // 4), min(len(cases), 4)
    figure = Figure(figsize=(max(3.2 * num_columns, 6.4), 2.8 * num_rows + 0.9), layout="constrained")
    lines = {}
    for index, case in enumerate(cases):
        axes = figure.add_subplot(num_rows, num_columns, index + 1, xscale="log", yscale="log", title=case)
        for colour, name in enumerate(names):
            points = sorted(
                (t.batch_size, t.microseconds[name])
                for t in timings
                if t.case == case and name in t.microseconds
            )
            if points:
                (lines[name],) = axes.plot(
                    *zip(*points, strict=True), ":" if name == FLOOR else "o-", color=f"C{colour}"
                )
        sizes = sorted({timing.batch_size for timing in timings})
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="batch", ylabel="" if index % num_columns else "microseconds a call")
    figure.suptitle(title)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=100)
