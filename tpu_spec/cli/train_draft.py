"""Trains a drafter on the model's own answers. Run it again to resume."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

from tpu_spec.cli.flags import MODEL_HELP
from tpu_spec.jobs.json_lines import PROMPTS_HELP, read_prompts
from tpu_spec.training.recipes import RECIPES


def add_flags(parser: argparse.ArgumentParser) -> None:
    def count(flag: str, default: int, what: str) -> None:
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{what} (default {default})")

    def by_device(flag: str, field: str, what: str, group: Any = parser) -> None:
        small, large = (getattr(recipe, field) for recipe in RECIPES.values())
        group.add_argument(flag, type=int, metavar="N", help=f"{what} (default {large}, or {small} on a CPU)")

    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--model", required=True, help=MODEL_HELP)
    add("--output", required=True, type=Path, metavar="FOLDER", help="where the drafter goes")
    add("--draft-type", choices=("eagle3", "dspark"), default="eagle3", help="(default eagle3)")
    add("--num-layers", type=int, metavar="N", help="of a DSpark drafter (default 5)")
    add("--markov-rank", type=int, metavar="N", help="of a DSpark drafter (default 256)")
    add("--work-folder", type=Path, metavar="FOLDER", help="for answers and progress (default OUTPUT.work)")
    source.add_argument("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    by_device("--num-prompts", "num_prompts", "prompts for the model to write", source)
    count("--max-tokens", 2048, "of each answer")
    by_device("--steps", "num_steps", "of training")
    count("--draft-vocab-size", 32_000, "tokens that it drafts")
    by_device("--batch-size", "batch_size", "prompts answered at once")
    add("--seed", type=int, default=0)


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
