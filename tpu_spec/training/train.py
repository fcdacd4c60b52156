"""The stages of training a drafter: corpus, fitting, export. Each resumes from the work folder."""

import functools
import hashlib
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from tpu_spec.jobs.files import write_atomically
from tpu_spec.metadata.params import parse_integer
from tpu_spec.migrations import RUN_FORMAT, upgrade_run
from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.identity import checkpoint_digest, spellings
from tpu_spec.models.interface import Model
from tpu_spec.models.layers import lm_head_of
from tpu_spec.models.linear import Linear
from tpu_spec.models.settings import Settings
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.text.tokenizer import find_tokenizer
from tpu_spec.training import corpus, dspark_loss, eagle_loss, held_out
from tpu_spec.training.export import Destination, save_dspark, save_head
from tpu_spec.training.new_drafters import dspark_config_for, head_config_for, initial_dspark, initial_weights
from tpu_spec.training.openings import openings
from tpu_spec.training.optimise import Teacher, fit
from tpu_spec.training.recipes import RECIPES

_BLOCK_SIZE = 16
# The KV cache has room for answers of this length on average. Longer ones make others wait.
_USUAL_ANSWER_TOKENS = 384


class DSparkSizes(NamedTuple):
    num_layers: int = 5
    markov_rank: int = 256


def train_head(
    model: str,
    output: Path,
    *,
    work_folder: Path,
    prompts: Sequence[str] | int | None,
    num_steps: int | None,
    draft_vocab_size: int,
    batch_size: int | None,
    seed: int,
    max_tokens: int = 2048,
    dspark: DSparkSizes | None = None,
) -> None:
    """Writes an EAGLE-3 head for `model` into `output`, or a DSpark drafter. See `train-draft --help`."""
    record = work_folder / "run.json"
    earlier = upgrade_run(checkpoint.read_json(record, required=False), record)
    # A run keeps the sizes that it began with, on whatever device it goes on.
    name = Settings(earlier, str(record)).choice("recipe", _recipe_of_device(), RECIPES)
    recipe = RECIPES[name]
    prompts = recipe.num_prompts if prompts is None else prompts
    num_steps = recipe.num_steps if num_steps is None else num_steps
    batch_size = recipe.batch_size if batch_size is None else batch_size
    counts = {"steps": num_steps, "batch_size": batch_size, "max_tokens": max_tokens}
    for field, count in (counts | (dspark._asdict() if dspark else {})).items():
        parse_integer(field, count, low=1)
    parse_integer("draft_vocab_size", draft_vocab_size, low=2)
    parse_integer("seed", seed, high=2**31 - 1)
    parse_integer("The number of prompts", prompts if isinstance(prompts, int) else len(prompts), low=1)
    existing = checkpoint.read_json(output / "config.json", required=False)
    if existing and "speculators_model_type" not in existing:
        raise ValueError(f"{output} holds a model that is not a draft head. Choose another output folder.")
    folder = checkpoint.find_folder(model, with_weights=False)
    raw_config, tokenizer = checkpoint.read_config(folder), find_tokenizer(folder)
    config = LlamaConfig.from_dict(raw_config)
    if tokenizer is None or not tokenizer.has_chat_template:
        raise ValueError(f"Training needs a tokenizer and a chat template, and {model!r} lacks one.")
    output.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
    _claim(
        record, earlier, model, {"prompts": digest, "seed": seed, "max_tokens": max_tokens, "recipe": name}
    )

    target, _, _, eos_token_ids = load_pretrained(model, None, None, "bfloat16")
    sources = openings(prompts, with_passages=recipe.with_passages) if isinstance(prompts, int) else prompts
    sizes = _engine_sizes(target, corpus.prompt_lengths(tokenizer, sources), max_tokens, batch_size)
    weights, engine = target.params, Engine(target, eos_token_ids=eos_token_ids, **sizes)
    conversations = corpus.write_corpus(engine, tokenizer, work_folder, sources, max_tokens, seed)
    del engine  # and its cache

    # Among tokens that are equally common, a lower id is the commoner in the tokenizer's own training.
    uses = np.bincount(np.concatenate([x.token_ids for x in conversations]), minlength=config.vocab_size)
    commonest_first = np.argsort(-uses, kind="stable")
    target_ids = np.sort(commonest_first[:draft_vocab_size])
    lm_head = Linear(lm_head_of(weights).weight[:, target_ids].astype(jnp.float32))
    where, key = Destination(output, target_ids, model, raw_config), jax.random.key(seed)
    conversations, held_prompts = held_out.split(conversations)

    def train(name: str, loss: Any, save: Any, draft_config: Any, initial: Any) -> None:
        teacher = Teacher(config, weights, lm_head, draft_config.aux_layers)
        trial = held_out.HeldOut(teacher, held_prompts, eos_token_ids)
        for step, trained in fit(
            functools.partial(loss, draft_config),
            initial,
            teacher,
            conversations,
            num_steps=num_steps,
            tokens_per_step=recipe.tokens_per_step,
            seed=seed,
            checkpoint=work_folder / f"{name}-{num_steps}-steps-{len(target_ids)}-tokens.npz",
            devices=jax.local_devices(),
        ):
            if step == num_steps:
                save(where, draft_config, trained)
            if held_prompts:
                with tempfile.TemporaryDirectory() as copy:
                    save(where._replace(folder=Path(copy)), draft_config, trained)
                    figure = f"{trial.tokens_per_step(Path(copy)):.2f} tokens a step"
                method = f"greedy at K = {held_out.NUM_DRAFTS}, on {len(held_prompts)} held-out prompts"
                tqdm.tqdm.write(f"Step {step}: {figure}, {method}.", sys.stderr)

    if dspark is None:
        head = head_config_for(config)
        train("head", eagle_loss.loss_and_agreement, save_head, head, initial_weights(head, weights, key))
    else:
        drafter = dspark_config_for(config, dspark.num_layers, mask_token_id=int(commonest_first[-1]))
        initial = initial_dspark(drafter, weights, dspark.markov_rank, len(target_ids), key)
        name = f"dspark-{dspark.num_layers}-layers-rank-{dspark.markov_rank}"
        train(name, dspark_loss.loss_and_agreement, save_dspark, drafter, initial)


def _recipe_of_device() -> str:
    return "small" if jax.default_backend() == "cpu" else "large"


def _engine_sizes(
    target: Model, prompt_lengths: Sequence[int], max_tokens: int, batch_size: int
) -> dict[str, Any]:
    longest = min(max(prompt_lengths) + max_tokens, target.context_length)
    usual = min(sum(prompt_lengths) // len(prompt_lengths) + _USUAL_ANSWER_TOKENS, longest)
    num_blocks = batch_size * -(-usual // _BLOCK_SIZE)
    if memory := jax.local_devices()[0].memory_stats():  # a CPU gives none
        cache = jax.tree.leaves(target.cache_shape(1, _BLOCK_SIZE))
        free_bytes = memory["bytes_limit"] - memory["bytes_in_use"]
        num_blocks = min(num_blocks, free_bytes // 2 // sum(x.size * x.dtype.itemsize for x in cache))
    # Each bucket is a program to compile, and an accelerator gains little from a small one.
    wide = {"min_batch_bucket": batch_size, "prefill_chunk_size": 2048, "max_prefill_seqs": 32}
    return ({} if jax.default_backend() == "cpu" else wide) | {
        "max_num_seqs": batch_size,
        "max_model_len": longest,
        "block_size": _BLOCK_SIZE,
        "num_blocks": max(-(-longest // _BLOCK_SIZE), num_blocks),
    }


def _claim(record: Path, earlier: dict[str, Any], model: str, settings: dict[str, object]) -> None:
    """Makes sure that what the work folder holds came from the same settings."""
    record.parent.mkdir(parents=True, exist_ok=True)
    settings = {"format": RUN_FORMAT, "model": checkpoint_digest(model)} | settings
    changed = [name for name, value in settings.items() if earlier.get(name, value) != value]
    if not {*spellings(str(earlier.get("model_name", model)))} & {*spellings(model)}:
        changed.insert(0, "model")
    if changed:
        raise ValueError(
            f"{record.parent} holds a run with another {changed[0]}. Delete it, or choose another folder."
        )
    with write_atomically(record) as file:
        file.write(json.dumps(settings).encode())
