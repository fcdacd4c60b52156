"""Compares the count with the real compiler's schedules of commit aca1943's kernel, and fits its constants.

python -m scripts.tpu_estimate.calibrate --logits logits.npy
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tpu_spec
from scripts.tpu_estimate import replay
from scripts.tpu_estimate.programs import Program
from tpu_spec.bench import workloads

COMMIT = "aca1943"
_CASES = ("greedy", "temperature", "top-k", "top-p", "extras", "large-k", "hot", "flat", "all-equal", "mixed")
# Microseconds on a v5e by that compiler's schedule, for 64 rows from SmolLM2-135M-Instruct.
COMPILED = {
    Program("sample", 128, 151_936): dict(
        zip(_CASES, (48.0, 53.5, 57.8, 79.0, 119, 104, 210, 199, 232, 164), strict=True)
    ),
    Program("sample", 16, 151_936): dict(
        zip(_CASES, (7.2, 7.2, 8.1, 10.7, 16.1, 10.7, 26.0, 24.8, 34.5, 20.8), strict=True)
    ),
    Program("sample", 80, 151_936): {"top-k": 36.4, "top-p": 49.6},
    Program("coupled", 16, 151_936): {"top-k": 38.4, "top-p": 51.8},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--logits", type=Path, required=True, help="a .npy file of that model's logits")
    logits, root = parser.parse_args().logits.resolve(), Path(__file__).resolve().parents[2]
    if COMMIT in tpu_spec.__file__:
        compare(workloads.load_rows(logits))
        return
    # This script runs again, beside that commit's package.
    with tempfile.TemporaryDirectory(suffix=COMMIT) as folder:
        package = ["git", "archive", COMMIT, "tpu_spec", "metadata", "pallas_kernels"]
        archive = subprocess.run(package, cwd=root, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        Path(folder, "scripts").symlink_to(root / "scripts")
        command = [sys.executable, "-m", "scripts.tpu_estimate.calibrate", f"--logits={logits}"]
        subprocess.run(command, cwd=folder, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)


def compare(rows: np.ndarray) -> None:
    points = []
    print(f"{'call':<9}{'batch':>6}  {'case':<13}{'compiled':>9}{'counted':>9}{'error':>7}")
    for program, times in COMPILED.items():
        count = program.counter(rows)
        for name, time in times.items():
            work = count(workloads.CASES[name])
            points.append((work.bundles, work.hbm_bytes, time))
            figures = f"{time:9.1f}{work.microseconds:9.1f}{work.microseconds / time - 1:+7.0%}"
            print(f"{program.call:<9}{program.batch:6}  {name:<13}{figures}", flush=True)

    bundles, hbm_bytes, compiled = np.transpose(points)

    def error(constants: tuple[float, int]) -> float:
        return np.sqrt(np.mean((replay.microseconds(bundles, hbm_bytes, *constants) / compiled - 1) ** 2))

    best = min(
        ((slack / 100, around) for slack in range(80, 200) for around in range(0, 4000, 100)), key=error
    )
    for title, constants in (("In use", (replay.SLACK, replay.AROUND_KERNEL)), ("Best fit", best)):
        print(f"{title}: SLACK, AROUND_KERNEL = {constants}, with an RMS error of {error(constants):.1%}")


if __name__ == "__main__":
    main()
