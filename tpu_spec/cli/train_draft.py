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
        help="train an EAGLE-3 head or a DSpark drafter",
        description="Trains a drafter on the model's own answers. Run it again to resume.",
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face Hub name or a folder")
    add("--output", required=True, type=Path, metavar="FOLDER", help="where the drafter goes")
    add("--draft-type", choices=("eagle3", "dspark"), default="eagle3", help="(default eagle3)")
    add("--num-layers", type=int, metavar="N", help="of a DSpark drafter (default 5)")
    add("--markov-rank", type=int, metavar="N", help="of a DSpark drafter (default 256)")
    add(
        "--work-folder",
        type=Path,
        metavar="FOLDER",
        help="for answers and progress (default OUTPUT.work)",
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
    add("--max-tokens", type=int, default=2048, metavar="N", help="of each answer (default 2048)")
    add("--steps", type=int, default=1000, metavar="N", help="of about 2,048 tokens each (default 1000)")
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
    from tpu_spec.training.train import DSparkSizes, train_head

    sizes = {name: value for name in DSparkSizes._fields if (value := getattr(arguments, name)) is not None}
    if sizes and arguments.draft_type != "dspark":
        raise ValueError(f"--{next(iter(sizes)).replace('_', '-')} needs --draft-type dspark.")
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
        max_tokens=arguments.max_tokens,
        dspark=DSparkSizes(**sizes) if arguments.draft_type == "dspark" else None,
    )
    print(f"Use it with --draft {arguments.output}. {work_folder} can be deleted.", file=sys.stderr)
    return 0
