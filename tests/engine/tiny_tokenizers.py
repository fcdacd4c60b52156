"""Writes small tokenizers of the two kinds that the supported models have."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]


def byte_fallback(folder, **config):
    """Llama 2's kind: a space starts a piece, and other characters are spelt in bytes."""
    pieces = ["▁", *"abdegiost", "▁a", "▁i", "▁is", "▁good", "▁▁", "ab", "é", "\ufffd", "▁\ufffd"]
    vocabulary = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = models.BPE({t: i for i, t in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _save(tokenizer, folder, config)


def byte_level(folder, **config):
    """Llama 3's and Qwen's kind, in which a token may end one character and begin the next."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelt, _),) = splitter.pre_tokenize_str("ab 茶🍵é\ufffd is")
    pieces = {spelt[start : start + size] for start in range(len(spelt)) for size in (2, 3, 4)}
    vocabulary = dict.fromkeys([*SPECIAL, *sorted(splitter.alphabet()), *sorted(pieces)])
    tokenizer = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return _save(tokenizer, folder, config)


def _save(tokenizer, folder, config):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
