"""Parses the command line, and turns the errors that a user can mend into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tpu_spec.cli import bench, check, generate, precompile, train_draft


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tpu-spec", description="Exact sampling and speculative decoding.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, precompile, check, bench, train_draft):
        command.register(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.run(arguments)
    except BrokenPipeError:  # the reader, `head` for one, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"tpu-spec: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"tpu-spec: warning: {message}", file=sys.stderr)
