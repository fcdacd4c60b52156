"""Tiny DFlash and DSpark checkpoints, and their forward pass in NumPy, with no cache."""

import dataclasses
import functools

import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.tiny import CONFIG, VOCAB, WIDTH

MASK, RANK = 7, 6
LAYERS = CONFIG | {"model_type": "qwen3"}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 3,
    "use_sliding_window": True,
}


@functools.cache
def transformers_model(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False)


@dataclasses.dataclass(kw_only=True)
class PlainDFlash:
    """`config` is what the loader reads. The other fields say what it means, and never look at it."""

    config: dict
    states: tuple  # indices into Transformers' `hidden_states`
    num_slots: int
    from_anchor: bool = False
    sees: tuple = (None, None)  # for each layer: (anchor, query, key) -> bool; None is every key
    rank: int = 0
    draft_vocab: int = VOCAB
    own_tables: tuple = ()
    embedding_scale: float = 1
    finish: object = None  # logits -> logits

    @functools.cached_property
    def tensors(self):
        shapes = {"fc.weight": (WIDTH, len(self.states) * WIDTH)}
        shapes |= {"hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
        for layer in range(2):
            shapes |= tiny.block_shapes(f"layers.{layer}", LAYERS, qk_norm=True)
        tables = {"embed_tokens": (VOCAB, WIDTH), "lm_head": (self.draft_vocab, WIDTH)}
        shapes |= {f"{name}.weight": tables[name] for name in self.own_tables}
        if self.rank:
            shapes |= {
                "markov_head.markov_w1.weight": (VOCAB, self.rank),
                "markov_head.markov_w2.weight": (self.draft_vocab, self.rank),
                "confidence_head.proj.weight": (1, WIDTH + self.rank),
                "confidence_head.proj.bias": (1,),
            }
        tensors = tiny.random_tensors(shapes, 5)
        if self.draft_vocab < VOCAB:
            tensors["d2t"] = self.target_ids - np.arange(self.draft_vocab)
            tensors["t2d"] = np.isin(np.arange(VOCAB), self.target_ids)
        return tensors

    @property
    def target_ids(self):
        return np.arange(self.draft_vocab) * (VOCAB // self.draft_vocab)

    def save(self, folder):
        return tiny.save(folder, self.config, self.tensors)

    def draft_logits(self, target, sequence, drafts):
        """Returns the logits of each of `drafts`, which follow `sequence`."""
        torch, model = pytest.importorskip("torch"), transformers_model(target)
        hidden_states = model(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states
        weights = {
            "embed_tokens": model.model.embed_tokens.weight.numpy(),
            "lm_head": model.lm_head.weight.numpy()[self.target_ids],
        } | {name.removesuffix(".weight"): x.astype(float) for name, x in self.tensors.items()}

        def linear(name, x):
            return x @ weights[name].T

        def norm(name, x):
            return (
                weights[name] * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + CONFIG["rms_norm_eps"])
            )

        def rotated(heads, positions):
            angles = positions[:, None, None] * CONFIG["rope_theta"] ** -(np.arange(4) / 4)
            pairs = (heads[..., :4] + 1j * heads[..., 4:]) * np.exp(1j * angles)
            return np.concatenate([pairs.real, pairs.imag], axis=-1)

        anchor = len(sequence) - 1
        positions = np.arange(anchor + self.num_slots)
        context = norm("hidden_norm", linear("fc", np.hstack([hidden_states[i][0] for i in self.states])))
        x = weights["embed_tokens"][[sequence[-1]] + [MASK] * (self.num_slots - 1)] * self.embedding_scale
        for index, sees in enumerate(self.sees):
            layer, attention = f"layers.{index}", f"layers.{index}.self_attn"
            rows = np.vstack([context, norm(f"{layer}.input_layernorm", x)])
            q, k, v = (linear(f"{attention}.{n}_proj", rows).reshape(len(rows), -1, 8) for n in "qkv")
            q, k = (rotated(norm(f"{attention}.{n}_norm", y), positions) for n, y in (("q", q), ("k", k)))
            shares = np.exp(np.einsum("qhd,khd->hqk", q[anchor:], k.repeat(2, axis=1)) / np.sqrt(8))
            if sees:
                shares *= sees(anchor, positions[anchor:, None], positions[None])
            mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v.repeat(2, axis=1))
            x = x + linear(f"{attention}.o_proj", mixed.reshape(len(x), -1))
            inner = norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (linear(f"{layer}.mlp.{name}_proj", inner) for name in ("gate", "up"))
            x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        logits = linear("lm_head", norm("norm", x))[0 if self.from_anchor else 1 :][: len(drafts)]
        logits = self.finish(logits) if self.finish else logits
        if self.rank:
            previous = weights["markov_head.markov_w1"][[sequence[-1], *drafts[:-1]]]
            logits += linear("markov_head.markov_w2", previous)
        full = np.full((len(drafts), VOCAB), -np.inf)
        full[:, self.target_ids] = logits
        return full


def z_lab(options=None, **top):
    nested = {"mask_token_id": MASK, "target_layer_ids": [0, 1]} | (options or {})
    head = {"architectures": ["DFlashDraftModel"], "num_target_layers": 2, "block_size": 5}
    return LAYERS | head | {"dflash_config": nested} | top


def speculators(kind, layers=None, **top):
    return {
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "verifier": {"name_or_path": None}},
        "transformer_layer_config": LAYERS | (layers or {}),
        "aux_hidden_state_layer_ids": [0, 1],
        "mask_token_id": MASK,
        "block_size": 4,
        "draft_vocab_size": VOCAB,
    } | top


DRAFTERS = {
    "z-lab, sliding": PlainDFlash(
        config=z_lab(
            {"input_embedding_scale": 2.0, "output_multiplier": 3.0, "final_logit_softcapping": 4.0},
            **SLIDING,
        ),
        states=(1, 2),
        num_slots=5,
        sees=(lambda _, query, key: (key <= query) & (key > query - 3), None),
        embedding_scale=2,
        finish=lambda logits: 4 * np.tanh(3 * logits / 4),
    ),
    "z-lab, not causal": PlainDFlash(
        config=z_lab(is_causal=False, **SLIDING),
        states=(1, 2),
        num_slots=5,
        sees=(lambda _, query, key: abs(query - key) < 3, None),
    ),
    "speculators, DFlash": PlainDFlash(
        config=speculators("dflash", SLIDING | {"model_type": "llama"}, max_anchors=256),
        states=(0, 1),
        num_slots=4,
        sees=(lambda anchor, _, key: key >= anchor - 3, None),
    ),
    "speculators, DSpark": PlainDFlash(
        config=speculators(
            "dspark", SLIDING, markov_rank=RANK, draft_vocab_size=100, sample_from_anchor=True
        ),
        states=(0, 1),
        num_slots=4,
        from_anchor=True,
        sees=(lambda anchor, query, key: (key <= query) & (key >= anchor - 3), None),
        rank=RANK,
        draft_vocab=100,
        own_tables=("lm_head",),
    ),
    "speculators, older DSpark": PlainDFlash(
        config=speculators("dspark", markov_rank=RANK, use_aux_hidden_state=True, draft_vocab_size=None),
        states=(0, 1),
        num_slots=4,
        rank=RANK,
    ),
    "SpecForge": PlainDFlash(
        config=z_lab(
            {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}
            | {"markov_rank": RANK, "markov_head_type": "vanilla", "confidence_head_with_markov": True},
            architectures=["DSparkDraftModel"],
        ),
        states=(1, 2),
        num_slots=5,
        from_anchor=True,
        rank=RANK,
    ),
    "DeepSpec": PlainDFlash(
        config=LAYERS
        | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 0], "mask_token_id": MASK}
        | {
            "block_size": 7,
            "markov_rank": RANK,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
        },
        states=(0, 1),
        num_slots=7,
        from_anchor=True,
        rank=RANK,
        own_tables=("embed_tokens", "lm_head"),
    ),
}
