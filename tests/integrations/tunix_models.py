"""Tiny models of each of Tunix's families, with random weights that make every part matter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix import RolloutConfig
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common

from tests.engine.tiny import VOCAB, WIDTH
from tpu_spec.integrations.tunix import TpuSpecRollout

PAD, BOS, EOS, WINDOW = 0, 1, 2, 6
SIZES = {
    "num_layers": 2,
    "embed_dim": WIDTH,
    "hidden_dim": 48,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 8,
}
LLAMA = SIZES | {"vocab_size": VOCAB, "rope_theta": 500, "norm_eps": 1e-5}
GEMMA = SIZES | {"num_embed": VOCAB, "sliding_window_size": WINDOW}
FAMILIES = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**LLAMA)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**LLAMA, use_tied_embedding=True)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**LLAMA)),
    "qwen3 with experts": (qwen3.Qwen3, qwen3.ModelConfig(**LLAMA, num_experts=2, num_experts_per_tok=2)),
    "gemma2": (
        gemma.Gemma,
        gemma.ModelConfig(
            **GEMMA,
            final_logit_softcap=2.0,
            attn_logits_soft_cap=2.0,
            use_post_attn_norm=True,
            use_post_ffw_norm=True,
            attention_types=(gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL),
        ),
    ),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**GEMMA, param_dtype=jnp.float32)),
    "gemma4": (gemma4.Gemma4, gemma4.ModelConfig(**GEMMA)),
}
# A sampled pad token would be hidden from the trainer's attention, and not from the sampler's.
CONFIG = RolloutConfig(
    max_prompt_length=24,
    max_tokens_to_generate=12,
    kv_cache_size=40,
    temperature=0.8,
    seed=3,
    return_logprobs=True,
    rollout_vllm_sampling_kwargs={"logit_bias": {PAD: -np.inf}},
)
PROMPTS = ["5 6 7 5 6 7 5 6 7 9 5 6 7 8 5 6 7 5 6", "40 0 41"]


class Numbers:
    """Each token is written as its id."""

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def make_model(family, lora=None, **overrides):
    kind, config = FAMILIES[family]

    def build():
        model = kind(dataclasses.replace(config, **overrides), rngs=nnx.Rngs(0))
        if lora is None:
            return model
        provider = qwix.LoraProvider(rank=2, alpha=3.0, **{"module_path": ".*(_proj|_einsum|lm_head)"} | lora)
        return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(0))

    graph, shapes = nnx.split(nnx.eval_shape(build))
    return nnx.merge(graph, random_like(shapes, 0))


def random_like(state, seed):
    rng = np.random.default_rng(seed)

    def draw(like):
        values = rng.normal(like.ndim == 1, 0.2, like.shape)
        return jax.device_put(
            (values if jnp.issubdtype(like.dtype, jnp.floating) else 20 * values).astype(like.dtype)
        )

    return jax.tree.map(draw, state)


def make_rollout(model, mesh=None, config=CONFIG, **options):
    options = {"implementation": "reference", "prefill_chunk_size": 8, "block_size": 4} | options
    return TpuSpecRollout(model, Numbers(), mesh, config, **options)


def assert_has_the_trainers_logprobs(output, model, atol=2e-4):
    """Compares with the forward that Tunix trains with, less the pad token that `CONFIG` bans.

    The padding goes on the right, since on the left it would move Gemma's window.
    """
    prompts = [row[row != PAD] for row in output.left_padded_prompt_tokens]
    texts = np.full((len(prompts), 48), PAD)
    is_sampled = np.zeros(texts.shape, bool)
    for row, (prompt, tokens) in enumerate(zip(prompts, output.tokens, strict=True)):
        texts[row, : len(prompt) + len(tokens)] = [*prompt, *tokens]
        is_sampled[row, len(prompt) : len(prompt) + len(tokens)] = True
    options = {"return_logits": True, "temperature": CONFIG.temperature}
    _, logits = common.compute_per_token_logps(
        *nnx.split(model), *np.split(texts, [1], 1), PAD, EOS, **options
    )
    logits = np.asarray(logits, np.float64)[is_sampled[:, 1:]]
    expected = logits[np.arange(len(logits)), texts[is_sampled]] - np.log(np.exp(logits[:, 1:]).sum(axis=1))
    assert len(expected) > len(prompts) * WINDOW
    np.testing.assert_allclose(np.concatenate(output.logprobs), expected, atol=atol)
