"""`tpu-spec train-draft`."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

from tpu_spec.cli.prompt_file import read_prompts


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "train-draft",
        help="train an EAGLE-3 head",
        description="Trains an EAGLE-3 head on the model's own answers. Run it again to resume.",
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face Hub name or a folder")
    add("--output", required=True, type=Path, metavar="FOLDER", help="where the head goes")
    add(
        "--work-folder",
        type=Path,
        metavar="FOLDER",
        help="for answers, states and progress (default OUTPUT.work)",
    )
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompts", type=Path, metavar="FILE", help='JSON Lines, each with a "prompt"')
    source(
        "--num-prompts",
        type=int,
        default=2000,
        metavar="N",
        help="prompts for the model to write (default 2000)",
    )
    add("--steps", type=int, default=1000, metavar="N", help="optimizer steps of 2,048 tokens (default 1000)")
    add(
        "--draft-vocab-size",
        type=int,
        default=32_000,
        metavar="N",
        help="tokens that it drafts (default 32000)",
    )
    add("--batch-size", type=int, default=64, metavar="N", help="prompts answered at once (default 64)")
    add("--seed", type=int, default=0)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("optax") is None:
        raise ValueError("train-draft needs optax. Install it with: pip install optax")
    from tpu_spec.training.train import train_head

    output = arguments.output.resolve()
    work_folder = arguments.work_folder or output.with_name(f"{output.name}.work")
    train_head(
        arguments.model,
        output,
        work_folder=work_folder,
        prompts=read_prompts(arguments.prompts) if arguments.prompts else arguments.num_prompts,
        num_steps=arguments.steps,
        draft_vocab_size=arguments.draft_vocab_size,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
    )
    print(f"Use it with --draft {arguments.output}. {work_folder} can be deleted.", file=sys.stderr)
    return 0
