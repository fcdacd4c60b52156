"""A benchmark's `--json` and `--plot`."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from tpu_spec.jobs.write_errors import naming


def add_flags(parser: argparse.ArgumentParser) -> None:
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
