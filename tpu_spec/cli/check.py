"""Runs this device's kernels against the reference, and prints a report for a bug."""

import argparse
import contextlib
import importlib.metadata
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from tpu_spec.bench import device_check, jax_timing
from tpu_spec.cli import bench_flags
from tpu_spec.sampler.backends import choice

_PACKAGES = ("tpu-spec", "jax", "jaxlib", "libtpu", "torch", "torch_xla", "triton", "tpu-inference")


def add_flags(parser: argparse.ArgumentParser) -> None:
    bench_flags.add_sizes(parser, [1, 8, 40], 128_256)
    parser.add_argument(
        "--implementation",
        action="append",
        choices=[name for name in choice.IMPLEMENTATIONS if name != "reference"],
        help="may be repeated (default: the device's kernel, and xla)",
    )


def run(arguments: argparse.Namespace) -> int:
    batch_sizes, vocab_size = bench_flags.read_sizes(arguments)
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(_installed_versions()))
    try:
        devices, kernel = jax.local_devices(), choice.kernel_of_device()
    except RuntimeError as error:
        raise ValueError(f"JAX cannot start: {error}") from None
    print(f"{len(devices)} x {devices[0].device_kind} ({devices[0].platform})")
    if kernel is None:
        print(_why_no_kernel(devices[0].platform))
    names = list(dict.fromkeys(arguments.implementation or filter(None, (kernel, "xla"))))
    for name in names:
        choice.check_implementation(name)

    runs: dict[str, tuple[str, Any]] = {name: (name, None) for name in names}
    if len(devices) > 1:
        mesh = jax_timing.mesh_of(len(devices))
        runs[f"{len(devices)} x {names[0]}"] = (names[0], mesh)

    print(f"\n{vocab_size} synthetic bfloat16 logits a row. A time includes making them, and dispatch.\n")
    print("Compiling, and running the reference.", file=sys.stderr)
    with ThreadPoolExecutor(1) as thread:
        attention = kernel and thread.submit(
            device_check.attention_faults, "tpu" if kernel == "pallas" else "gpu"
        )
        trials = list(device_check.trials(batch_sizes, vocab_size))
        references = device_check.compile_and_expect(trials, runs.values())
    print(
        _row("case", "requests", "back end", "as reference", "microseconds"), _row(*["-" * 13] * 5), sep="\n"
    )
    outcomes: dict[str, list[device_check.Outcome]] = {label: [] for label in runs}
    for trial, expected in zip(trials, references, strict=True):
        for label, (name, mesh) in runs.items():
            outcomes[label].append(outcome := device_check.run_trial(trial, name, expected, mesh))
            equal = f"{outcome.num_draws - outcome.num_different}/{outcome.num_draws}"
            cells = ("error", "") if outcome.error else (equal, f"{outcome.microseconds:,.0f}")
            print(_row(trial.name, str(len(trial.call.logits)), label, *cells), flush=True)
    if attention:
        outcomes |= {name: [device_check.Outcome(error=fault)] for name, fault in attention.result().items()}

    print()
    for label, results in outcomes.items():
        print(f"{label}: {'ok' if device_check.is_sound(results) else 'FAILED'}")
        for message in dict.fromkeys(result.error for result in results if result.error):
            print(f"  {message}")
    return 0 if all(map(device_check.is_sound, outcomes.values())) else 1


def _installed_versions() -> list[str]:
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return versions


def _why_no_kernel(device_platform: str) -> str:
    if device_platform == "gpu":
        return "The Triton kernel cannot run: it needs the cuda extra."
    return "JAX finds no accelerator. If there is one, install the tpu or cuda extra and see JAX_PLATFORMS."


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell.rjust(13) for cell in cells)} |"
