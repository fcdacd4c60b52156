"""The stages of training a head: corpus, states, fitting, export. Each resumes from the work folder."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.metadata.params import parse_integer
from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Linear, lm_head_of
from tpu_spec.models.llama import build_llama
from tpu_spec.models.tokenizer import find_tokenizer, read_eos_token_ids
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.loading import read_weights
from tpu_spec.training import corpus
from tpu_spec.training.export import save_head
from tpu_spec.training.files import write_atomically
from tpu_spec.training.new_head import head_config_for
from tpu_spec.training.optimise import fit_head
from tpu_spec.training.states import record_states


def train_head(
    model: str,
    output: Path,
    *,
    work_folder: Path,
    prompts: Sequence[str] | int,
    num_steps: int,
    draft_vocab_size: int,
    batch_size: int,
    seed: int,
) -> None:
    """Writes an EAGLE-3 head for `model` into `output`. See `tpu-spec train-draft --help`."""
    parse_integer("steps", num_steps, low=1)
    parse_integer("draft_vocab_size", draft_vocab_size, low=2)
    parse_integer("seed", seed, high=2**31 - 1)
    parse_integer("The number of prompts", prompts if isinstance(prompts, int) else len(prompts), low=1)
    existing = checkpoint.read_json(output / "config.json", required=False)
    if existing and "speculators_model_type" not in existing:
        raise ValueError(f"{output} holds a model that is not a draft head. Choose another output folder.")
    folder = checkpoint.find_folder(model, with_weights=False)
    raw_config, tokenizer = checkpoint.read_json(folder / "config.json"), find_tokenizer(folder)
    target_config = LlamaConfig.from_dict(raw_config)
    if tokenizer is None or not tokenizer.has_chat_template:
        raise ValueError(f"Training needs a tokenizer and a chat template, and {model!r} lacks one.")
    output.mkdir(parents=True, exist_ok=True)
    _claim(
        work_folder,
        {"model": model, "prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(), "seed": seed},
    )

    config = head_config_for(target_config)
    weights = read_weights(model, target_config, jnp.bfloat16)
    target = build_llama(target_config, weights, platform=jax.default_backend(), aux_layers=config.aux_layers)
    engine = Engine(
        target,
        tokenizer=tokenizer,
        eos_token_ids=read_eos_token_ids(folder, tokenizer),
        max_num_seqs=batch_size,
        max_model_len=min(corpus.longest_conversation(tokenizer, prompts), target.context_length),
    )
    conversations = corpus.write_corpus(engine, tokenizer, work_folder, prompts, seed)
    del engine  # and its cache
    states = record_states(target, conversations, work_folder)

    # The commonest tokens. Among equals, a lower id is the commoner in the tokenizer's own training.
    counts = np.bincount(np.concatenate(conversations), minlength=target.vocab_size)
    target_ids = np.sort(np.argsort(-counts, kind="stable")[:draft_vocab_size])
    lm_head = Linear(lm_head_of(weights).weight[:, target_ids].astype(jnp.float32))
    progress = work_folder / f"head-{num_steps}-steps-{len(target_ids)}-tokens.npz"
    head = fit_head(
        config, weights, lm_head, conversations, states, num_steps=num_steps, seed=seed, checkpoint=progress
    )
    save_head(output, config, head, target_ids, model, raw_config)


def _claim(work_folder: Path, settings: dict[str, object]) -> None:
    """Makes sure that what the folder holds came from the same settings."""
    work_folder.mkdir(parents=True, exist_ok=True)
    path = work_folder / "run.json"
    earlier = checkpoint.read_json(path, required=False)
    if changed := [name for name, value in settings.items() if earlier.get(name, value) != value]:
        raise ValueError(
            f"{work_folder} holds a run with another {changed[0]}. Delete it, or choose another folder."
        )
    with write_atomically(path) as file:
        file.write(json.dumps(settings).encode())
