"""Measures a drafter on prompts that it does not train on, by decoding them with it."""

from collections.abc import Sequence
from pathlib import Path

import jax

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.models.llama import build_llama
from tpu_spec.proposers.loading import load_proposer
from tpu_spec.runtime.engine import Engine
from tpu_spec.training.optimise import CONVERSATIONS_FOR_SCALES, Teacher
from tpu_spec.training.rows import Conversation

NUM_DRAFTS = 4
_MOST_PROMPTS, _AT_MOST_ONE_IN = 64, 100
_MAX_TOKENS, _BATCH_SIZE = 128, 16


def split(conversations: Sequence[Conversation]) -> tuple[list[Conversation], list[list[int]]]:
    """Returns the conversations to train on, and the prompts of the others. A checkpoint needs the first."""
    count = len(conversations)
    held = range(CONVERSATIONS_FOR_SCALES, count, max(-(-count // _MOST_PROMPTS), _AT_MOST_ONE_IN))
    prompts = [list(token_ids[:length]) for token_ids, length in (conversations[index] for index in held)]
    return [x for index, x in enumerate(conversations) if index not in held], prompts


class HeldOut:
    def __init__(self, teacher: Teacher, prompts: list[list[int]], eos_token_ids: Sequence[int]) -> None:
        self._teacher, self._prompts, self._eos_token_ids = teacher, prompts, eos_token_ids
        self._engine: Engine | None = None

    def tokens_per_step(self, drafter: Path) -> float:
        """Decodes greedily, with `NUM_DRAFTS` drafts."""
        config, weights, _, aux_layers = self._teacher
        proposer = load_proposer(
            drafter,
            embedding=weights.embedding,
            lm_head=weights.lm_head and weights.lm_head.weight,
            num_target_layers=len(weights.blocks),
            vocab_size=config.vocab_size,
        )
        assert proposer is not None
        if self._engine is None:
            batch_size = min(len(self._prompts), _BATCH_SIZE)
            self._engine = Engine(
                build_llama(config, weights, platform=jax.default_backend(), aux_layers=aux_layers),
                proposer=proposer,
                eos_token_ids=self._eos_token_ids,
                num_speculative_tokens=NUM_DRAFTS,
                max_num_seqs=batch_size,
                min_batch_bucket=batch_size,
                max_prefill_seqs=1,
                max_model_len=min(max(map(len, self._prompts)) + _MAX_TOKENS, config.rope.context_length),
            )
        else:
            self._engine.update_weights(draft=proposer.params)
        outputs = self._engine.generate(self._prompts, SamplingParams(temperature=0, max_tokens=_MAX_TOKENS))
        return sum(len(x.token_ids) for x in outputs) / max(sum(x.num_target_steps for x in outputs), 1)
