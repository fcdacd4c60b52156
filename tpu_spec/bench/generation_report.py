"""Shows generation measurements as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from tpu_spec.bench.generation import Measurement
from tpu_spec.bench.table import align


def series(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Groups the measurements with speculation that differ only in K."""
    groups: dict[str, list[Measurement]] = {}
    for row in measurements:
        if row.draft is not None:
            groups.setdefault(f"{row.draft}, {row.method}, T = {row.temperature:g}", []).append(row)
    return groups


def fastest(measurements: Sequence[Measurement]) -> dict[str, Measurement]:
    return {name: max(rows, key=lambda row: row.speedup) for name, rows in series(measurements).items()}


def format_table(measurements: Sequence[Measurement]) -> str:
    rows = [("draft", "method", "K", "T", "tokens/step", "acceptance by position", "tokens/s", "speed")]
    rows += [
        (
            row.draft or "none",
            row.method or "",
            str(row.num_speculative_tokens),
            f"{row.temperature:g}",
            f"{row.tokens_per_target_step:.2f} +- {row.standard_error:.2f}",
            " ".join(f"{share:.0%}" for share in row.acceptance_by_position),
            f"{row.tokens_per_second:.1f}",
            f"{row.speedup:.2f}x",
        )
        for row in measurements
    ]
    lines = [*align(rows), ""]
    for name, best in fastest(measurements).items():
        caveat = "" if best.speedup > 1 else ", but no speculation is faster"
        lines.append(f"{name}: the best K is {best.num_speculative_tokens} ({best.speedup:.2f}x){caveat}.")
    return "\n".join(lines)


def save_plot(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # optional
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    per_step, acceptance, speed = figure.subplots(1, 3)
    for name, rows in series(measurements).items():
        fixed = [row for row in rows if row.num_speculative_tokens != "auto"]
        fixed.sort(key=lambda row: int(row.num_speculative_tokens))
        lengths = [row.num_speculative_tokens for row in fixed]
        shares = (fixed or rows)[-1].acceptance_by_position
        (line,) = per_step.plot(lengths, [row.tokens_per_target_step for row in fixed], "o-", label=name)
        acceptance.plot(range(1, len(shares) + 1), shares, "o-")
        speed.plot(lengths, [row.speedup for row in fixed], "o-")
        for row in rows:
            if row not in fixed:
                style = {"color": line.get_color(), "linestyle": "--"}
                per_step.axhline(row.tokens_per_target_step, label=f"{name}, K = auto", **style)
                speed.axhline(row.speedup, **style)
    for axes in (per_step, speed):
        axes.margins(y=0.3)
    per_step.set(xlabel="K", ylabel="tokens per target step", ylim=(1, None))
    acceptance.set(xlabel="draft position", ylabel="share of drafts accepted", ylim=(0, 1))
    speed.set(xlabel="K", ylabel="speed against no speculation", ylim=(0, None))
    speed.axhline(1, color="grey", linestyle=":")
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
