"""`tpu-spec bench`."""

from typing import Any

from tpu_spec.cli import bench_generate, bench_sample


def register(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure the sampler, or what speculation gains")
    benchmarks = parser.add_subparsers(required=True, metavar="BENCHMARK")
    bench_sample.register(benchmarks)
    bench_generate.register(benchmarks)
