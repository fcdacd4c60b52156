"""The sizes of a training run, for a CPU and for an accelerator."""

from typing import NamedTuple


class Recipe(NamedTuple):
    num_prompts: int
    with_passages: bool  # whether some of the prompts that the model writes are long
    batch_size: int  # of the prompts that are answered at once
    num_steps: int
    tokens_per_step: int


RECIPES = {"small": Recipe(2000, False, 64, 1000, 2048), "large": Recipe(48_000, True, 512, 5000, 16_384)}
