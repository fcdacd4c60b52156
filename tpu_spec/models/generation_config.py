"""The sampling defaults that a checkpoint recommends, read as vLLM reads them."""

import os
from typing import Any

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.models.checkpoint import find_folder, read_json
from tpu_spec.models.settings import Settings

GENERATION_CONFIGS = ("auto", "vllm")
# The keys that count. Like vLLM, this passes over the rest, `do_sample` included.
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_KEYS = ("temperature", "top_k", "top_p", "min_p", *_PENALTIES, "max_new_tokens")


def sampling_defaults(model: str | os.PathLike[str], generation_config: str = "auto") -> dict[str, Any]:
    """Returns the `SamplingParams` fields that a model sets. No weights are read or fetched.

    Args:
        model: a Hugging Face Hub name or a folder.
        generation_config: "auto" for the model's own defaults, or "vllm" for none.
    """
    if generation_config not in GENERATION_CONFIGS:
        raise ValueError(f"{generation_config=} must be 'auto', or 'vllm' for none of the model's defaults.")
    if generation_config == "vllm":
        return {}
    path = find_folder(model, with_weights=False) / "generation_config.json"
    if not path.is_file():  # older checkpoints keep these settings with the model's
        path = path.with_name("config.json")
    settings, defaults = Settings(read_json(path), str(path)), {}
    for key in _KEYS:
        field = "max_tokens" if key == "max_new_tokens" else key
        if (value := settings.get(key)) is not None:
            try:
                defaults[field] = getattr(SamplingParams(**{field: value}), field)
            except ValueError as error:
                reason = f"{error} Correct it, or set generation_config to 'vllm'"
                settings.refuse(key, f"cannot be a default: {reason}")
    return defaults
