"""Writes tiny random checkpoints with the published tensor names."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

VOCAB, WIDTH, EOS = 300, 32, 2
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
)


def block_shapes(prefix, config, *, input_width=None, qkv_bias=False, qk_norm=False):
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    inputs = input_width or width
    attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (width, queries)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    shapes = {f"{prefix}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
    for module, matrices, flag in (("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias")):
        for name, shape in matrices.items():
            shapes[f"{prefix}.{module}.{name}_proj.weight"] = shape
            if config.get(flag) or (qkv_bias and name in "qkv"):
                shapes[f"{prefix}.{module}.{name}_proj.bias"] = shape[:1]
    return shapes | {f"{prefix}.self_attn.{name}_norm.weight": (size,) for name in "qk" if qk_norm}


def random_tensors(shapes, seed):
    rng = np.random.default_rng(seed)

    def draw(name, shape):
        if len(shape) == 1:
            return rng.normal(0 if name.endswith("bias") else 1, 0.2, shape)
        return rng.normal(0, 1 if "embed" in name else 1.3 * shape[1] ** -0.5, shape)

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def model_tensors(config, seed):
    family, table = config["model_type"], (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer in range(config["num_hidden_layers"]):
        options = {"qkv_bias": family in ("qwen2", "mimo"), "qk_norm": family == "qwen3"}
        shapes |= block_shapes(f"model.layers.{layer}", config, **options)
    return random_tensors(shapes, seed)


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_configs(folder, config, head_changes):
    """Returns the folders "model" and "head", which hold nothing but a config.json."""
    for name, settings in (("model", config), ("head", config | head_changes)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(settings))
    return folder / "model", folder / "head"


def write_model(folder, seed=0, *, with_tokenizer=True, **overrides):
    config = CONFIG | overrides
    save(folder, config, model_tensors(config, seed))
    if with_tokenizer:
        write_tokenizer(folder)
    return folder


def write_tokenizer(folder, *, reverse=False):
    """One token per byte, so a character may span several."""
    special = ["<pad>", "<s>", "</s>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(special + alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def eagle3_head(
    prefix="midlayer", *, seed=1, target_width=WIDTH, qk_norm=False, draft_vocab=100, **overrides
):
    """Returns a config and tensors in the original EAGLE-3 layout."""
    config = CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": draft_vocab} | overrides
    config.setdefault("eagle_aux_hidden_state_layer_ids", [0, 1, 2])
    width, vocab = config["hidden_size"], config["vocab_size"]
    shapes = block_shapes(prefix, config, input_width=2 * width, qk_norm=qk_norm) | {
        "fc.weight": (width, 3 * target_width),
        f"{prefix}.hidden_norm.weight": (width,),
        "norm.weight": (width,),
        "lm_head.weight": (draft_vocab, width),
        "embed_tokens.weight": (vocab, width),
    }
    for layer in range(1, config["num_hidden_layers"]):
        shapes |= block_shapes(f"layers.{layer}", config)
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * target_width,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{i}.weight": (target_width,) for i in range(3)}
    target_ids = np.arange(draft_vocab) * (vocab // draft_vocab)
    vocabulary = {"d2t": target_ids - np.arange(draft_vocab), "t2d": np.isin(np.arange(vocab), target_ids)}
    return config, random_tensors(shapes, seed) | vocabulary


def in_speculators_format(config):
    block = {name: value for name, value in config.items() if name in CONFIG}
    return {name: value for name, value in config.items() if name not in CONFIG} | {
        "norm_before_residual": config.get("norm_before_residual", False),
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {"algorithm": "eagle3", "verifier": {"name_or_path": None}},
        "transformer_layer_config": block,
    }


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}
