"""The flags that `check` and the benchmarks share: sizes, `--json` and `--plot`."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from tpu_spec.jobs.files import naming
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE
from tpu_spec.metadata.params import parse_integer


def add_sizes(parser: argparse.ArgumentParser, batch_sizes: list[int], vocab_size: int) -> None:
    add, shown = parser.add_argument, " ".join(map(str, batch_sizes))
    add("--batch-size", nargs="+", type=int, default=batch_sizes, metavar="B", help=f"default {shown}")
    add("--vocab-size", type=int, default=vocab_size, metavar="V", help="logits a row (default %(default)s)")


def read_sizes(arguments: argparse.Namespace) -> tuple[list[int], int]:
    batch_sizes = [parse_integer("--batch-size", size, low=1) for size in arguments.batch_size]
    return batch_sizes, parse_integer("--vocab-size", arguments.vocab_size, low=1, high=MAX_VOCAB_SIZE)


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them here; needs matplotlib")


def check_writable(arguments: argparse.Namespace) -> None:
    """Fails before the long run, and not after it."""
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}.")
        if path.is_dir():
            raise ValueError(f"{path} cannot be written: it is a folder.")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it with: pip install matplotlib")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot {arguments.plot} must end in .png, .svg or .pdf.")


def write_json(arguments: argparse.Namespace, **results: Any) -> None:
    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name != "run"}
        text = json.dumps({"settings": settings, **results}, indent=2, default=str)
        with naming(arguments.json):
            arguments.json.write_text(text + "\n")
