"""Parses the command line, and turns the errors that a user can correct into one line."""

import argparse
import errno
import importlib.metadata
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the process is the command's own."""
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _stop_at_once)
    try:
        arguments = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.run(arguments)
    except BrokenPipeError:  # the reader, `head` for one, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print("tpu-spec: error:", *message.split(), file=sys.stderr)
        return 1


def _stop_at_once(*_: Any) -> None:
    """An exception could be lost in one of JAX's callbacks, and Python crashes if it exits during a compile.

    Nothing needs tidying: results are flushed as they come, and every long job can resume after a kill.
    """
    os.write(2, b"\n")
    os._exit(130)


class _ShowVersion(argparse.Action):
    """Looks it up only when asked, since the other commands also run from a tree that is not installed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.prog, importlib.metadata.version("tpu-spec"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # These take a while to import, and Ctrl-C should be clean then too.
    from tpu_spec.cli import bench_generate, bench_sample, check, generate, precompile, train_draft

    parser = argparse.ArgumentParser(prog="tpu-spec", description="Exact sampling and speculative decoding.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add(commands, "generate", generate, "answer a prompt, or a file of them")
    _add(commands, "precompile", precompile, "fill the compile cache, or check a deployment without a TPU")
    _add(commands, "check", check, "test and time the kernels on this machine")
    bench = commands.add_parser("bench", help="measure the sampler, or what speculation gains")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    _add(benchmarks, "sample", bench_sample, "how fast sample and verify are")
    _add(benchmarks, "generate", bench_generate, "what speculation gains")
    _add(commands, "train-draft", train_draft, "train an EAGLE-3 head or a DSpark drafter")
    return parser


def _add(commands: Any, name: str, module: Any, summary: str) -> None:
    """A command is a module with `add_flags` and `run`. Its docstring heads its help."""
    parser = commands.add_parser(name, help=summary, description=module.__doc__)
    module.add_flags(parser)
    parser.set_defaults(run=module.run)


def _explain(error: Exception) -> str | None:
    """Returns None for a fault in the program, whose traceback is wanted in a bug report."""
    first_line = str(error).partition("\n")[0]
    if isinstance(error, MemoryError) or first_line.startswith("RESOURCE_EXHAUSTED"):
        return (
            "Out of memory. Lower --max-model-len, --max-num-seqs or --num-blocks, or use --dtype bfloat16"
            f" or more chips. ({first_line})"
        )
    if isinstance(error, OSError) and error.filename:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room, and run the same command again" if is_full else "Check the path"
        return f"{error.filename}: {error.strerror}. {remedy}."
    if isinstance(error, ValueError | OSError) or first_line.startswith("Unable to initialize backend"):
        return str(error)
    return None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"tpu-spec: warning: {message}", file=sys.stderr)
