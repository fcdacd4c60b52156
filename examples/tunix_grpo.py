"""Teaches a tiny random Llama to write vowels, with Tunix's GRPO and rollouts from tpu-spec.

It needs Tunix (see docs/rollouts.md) and no download. JAX_NUM_CPU_DEVICES=4 gives a CPU a mesh of 2 x 2.
"""

import functools
import string

import jax
import numpy as np
import optax
import tunix
from flax import nnx
from tunix.models.llama3.model import Llama3, ModelConfig

from tpu_spec.integrations.tunix import TpuSpecRollout


class Letters:
    """A tokenizer with one token for each letter. Any from `transformers` or SentencePiece works too."""

    pieces = ("<pad>", "<s>", "</s>", " ", ",", ".", *string.ascii_lowercase)

    def encode(self, text):
        return [self.pieces.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(self.pieces[i] for i in ids if i > self.eos_id())

    def pad_id(self):
        return 0

    def bos_id(self):
        return 1

    def eos_id(self):
        return 2


def train(num_steps=12, max_tokens=16, seed=0, report=print):
    def vowels(prompts, completions, **_):
        rewards = [sum(map(text.count, "aeiou")) / max_tokens for text in completions]
        report(f"reward {np.mean(rewards):.2f}: {completions[0]}")
        return rewards

    tp = 2 if jax.device_count() % 2 == 0 else 1
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, tp)), ("fsdp", "tp"))
    sizes = {"embed_dim": 32, "hidden_dim": 64, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    config = ModelConfig(num_layers=1, vocab_size=32, rope_theta=1_000_000, norm_eps=1e-5, **sizes)
    cluster = tunix.RLCluster(
        actor=Llama3(config, rngs=nnx.Rngs(0)),
        tokenizer=Letters(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
            rollout_engine=functools.partial(TpuSpecRollout, draft="ngram", num_speculative_tokens=2),
            rollout_config=tunix.RolloutConfig(
                max_prompt_length=16,
                max_tokens_to_generate=max_tokens,
                kv_cache_size=16 + max_tokens,
                temperature=0.7,
                top_p=0.95,
                seed=seed,
            ),
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(0.01), max_steps=num_steps, eval_every_n_steps=num_steps
            ),
        ),
    )
    learner = tunix.GRPOLearner(
        rl_cluster=cluster, algo_config=tunix.GRPOConfig(num_generations=8, beta=0.0), reward_fns=vowels
    )
    learner.train([{"prompts": np.array(["say something", "go on", "and then", "sing"])}] * num_steps)


if __name__ == "__main__":
    train()
