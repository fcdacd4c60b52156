"""Shows the sampler's timings as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_spec.bench.sampler_tasks import EAGER, EAGER_PEER, FLOOR, IN_JIT, OURS, VERIFY_BASELINE
from tpu_spec.bench.table import align
from tpu_spec.core.call import METHODS

# The case that each of these adds work to.
_BASELINES = {
    "extras": "top-k",
    "bad-words": "top-k",
    **dict.fromkeys(METHODS, VERIFY_BASELINE),
}
_WITH_DISPATCH = (EAGER, IN_JIT, EAGER_PEER)


class Timing(NamedTuple):
    case: str
    batch_size: int
    microseconds: dict[str, float]  # per call, by sampler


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
