"""Writes a tiny Llama with its tokenizer, and drafters for it. `logits_of` is the same model in NumPy."""

import itertools
import json
import string

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 1280, 64, 3, 4, 2, 64
EOS, MAX_LENGTH, ROPE_THETA, EPSILON = 1, 128, 10_000.0, 1e-6
FREQUENT = "ABCDEFGHIJKL"  # so that text repeats, n-grams hit and penalties matter
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": MAX_LENGTH,
    "rms_norm_eps": EPSILON,
    "rope_theta": ROPE_THETA,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}


def _tokenizer():
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pairs = itertools.product(string.ascii_lowercase + string.digits, repeat=2)
    merges = list(itertools.islice(pairs, VOCAB - len(tokens)))
    vocab = {token: index for index, token in enumerate(tokens + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    return tokenizer


TOKENIZER = _tokenizer()
FREQUENT_IDS = TOKENIZER.encode(FREQUENT).ids


def _layer(rng, prefix, scale, inputs=WIDTH, head_dim=HEAD_DIM):
    shapes = {
        "self_attn.q_proj": (HEADS * head_dim, inputs),
        "self_attn.k_proj": (KV_HEADS * head_dim, inputs),
        "self_attn.v_proj": (KV_HEADS * head_dim, inputs),
        "self_attn.o_proj": (WIDTH, HEADS * head_dim),
        **{f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
    }
    weights = {name: rng.normal(size=shape) * scale / shape[1] ** 0.5 for name, shape in shapes.items()}
    weights |= {f"{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
    return {f"{prefix}.{name}.weight": value for name, value in weights.items()}


def _weights(scale, embeddings, head):
    rng = np.random.default_rng(1)
    weights = {"model.embed_tokens.weight": embeddings, "model.norm.weight": np.ones(WIDTH)}
    for index in range(LAYERS):
        weights |= _layer(rng, f"model.layers.{index}", scale)
    weights["lm_head.weight"] = head
    return {name: value.astype(ml_dtypes.bfloat16).astype(np.float64) for name, value in weights.items()}


def _random_target():
    embeddings, head = np.random.default_rng(0).normal(size=(2, VOCAB, WIDTH))
    embeddings[:, 0], head = 8, head * 0.15
    head[FREQUENT_IDS, 0], head[EOS, 0] = 1.2, 0.9
    return _weights(0.8, embeddings, head)


def _constant_target():
    """Its logits are the same after any text, and exact in bfloat16, so a drafter can equal it."""
    head = np.zeros((VOCAB, WIDTH))
    head[:, 0] = np.random.default_rng(2).integers(-16, 16, VOCAB) / 8
    head[FREQUENT_IDS, 0] = 5
    return _weights(0, np.ones((VOCAB, WIDTH)), head)


RANDOM, CONSTANT = _random_target(), _constant_target()


def write_target(folder, weights):
    _write(folder, CONFIG, weights)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def write_multimodal_target(folder, weights):
    """The same model as the text half of a LLaVA. Served as text only, it needs no weights for images."""
    write_target(folder, {f"language_model.{name}": value for name, value in weights.items()})
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 2,
    }
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": 0,
    }
    (folder / "config.json").write_text(json.dumps(config | {"text_config": CONFIG, "vision_config": vision}))
    return str(folder)


def write_eagle3(folder, target, token_ids=range(VOCAB)):
    """A head that passes one of the target's hidden states to these rows of the target's own output layer."""
    weights = _layer(np.random.default_rng(3), "midlayer", 0, inputs=2 * WIDTH) | {
        "midlayer.hidden_norm.weight": np.ones(WIDTH),
        "norm.weight": np.ones(WIDTH),
        "fc.weight": np.eye(WIDTH, 3 * WIDTH),
        "lm_head.weight": target["lm_head.weight"][token_ids],
        "d2t": (token_ids - np.arange(len(token_ids))).astype(np.int32),
    }
    return _write(folder, CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": len(token_ids)}, weights)


def write_dflash(folder):
    """A block drafter that passes the mask token's embedding to the target's own output layer."""
    head_dim = 128  # tpu-inference has no bidirectional attention for 64
    weights = _layer(np.random.default_rng(4), "layers.0", 0, head_dim=head_dim) | {
        **{f"layers.0.self_attn.{name}_norm.weight": np.ones(head_dim) for name in "qk"},
        **{f"{name}.weight": np.ones(WIDTH) for name in ("norm", "hidden_norm")},
        "fc.weight": np.eye(WIDTH, 2 * WIDTH),
    }
    config = CONFIG | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 1,
        "head_dim": head_dim,
        "block_size": 4,
        "num_target_layers": LAYERS,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 1]},
    }
    return _write(folder, config, weights)


def _write(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    stored = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def logits_of(weights, token_ids):  # f64[n, V]
    count = len(token_ids)
    angles = np.outer(np.arange(count), ROPE_THETA ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False))

    def normed(x):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + EPSILON)

    def rotated(x):  # [heads, n, D]
        turned = (x[..., : HEAD_DIM // 2] + 1j * x[..., HEAD_DIM // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def project(layer, name, x):
        return x @ weights[f"model.layers.{layer}.{name}_proj.weight"].T

    def heads(x):
        x = x.reshape(count, -1, HEAD_DIM).swapaxes(0, 1)
        return np.repeat(x, HEADS // len(x), axis=0)

    state = weights["model.embed_tokens.weight"][token_ids]
    for layer in range(LAYERS):
        q, k, v = (heads(project(layer, f"self_attn.{name}", normed(state))) for name in "qkv")
        attention = np.tril(np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / HEAD_DIM**0.5))
        mixed = (attention / attention.sum(axis=-1, keepdims=True)) @ v
        state = state + project(layer, "self_attn.o", mixed.swapaxes(0, 1).reshape(count, -1))
        gate, up = (project(layer, f"mlp.{name}", normed(state)) for name in ("gate", "up"))
        state = state + project(layer, "mlp.down", gate / (1 + np.exp(-gate)) * up)
    return normed(state) @ weights["lm_head.weight"].T
