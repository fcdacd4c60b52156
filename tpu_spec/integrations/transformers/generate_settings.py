"""Refuses the settings of a `generate` call that would distort a logits processor's draws unnoticed."""

import inspect
from typing import Any

import transformers

# What `generate` applies to the logits before any processor of the caller's, and the value that turns it off.
_APPLIED_FIRST = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "sequence_bias": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def running_call() -> tuple[Any, Any]:
    """Finds the `generate` that is calling a processor. It tells one nothing, so this reads the stack.

    Returns its model, and the `generation_config` that each call makes from its arguments. Or None twice.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "generation_config" in frame.f_code.co_varnames:
            model, config = frame.f_locals.get("self"), frame.f_locals.get("generation_config")
            is_generate = isinstance(model, transformers.GenerationMixin)
            if is_generate and isinstance(config, transformers.GenerationConfig) and not config.is_assistant:
                return model, config
    return None, None


def check_call(model: Any, config: Any, *, has_repetition_penalty: bool) -> None:
    """A setting that the caller gave `generate` stands, unless it would apply twice."""
    ours = {"repetition_penalty"} if has_repetition_penalty else set()
    unwanted = {
        name: off
        for name, off in _APPLIED_FIRST.items()
        if (value := getattr(config, name)) not in (None, off, [])
        and (value == getattr(model.generation_config, name) or name in ours)
    }
    if unwanted:
        found = ", ".join(f"{name}={getattr(config, name)}" for name in unwanted)
        remedy = ", ".join(f"{name}={off}" for name, off in unwanted.items())
        raise ValueError(
            f"generate applies {found} from its generation_config before this processor sees the logits."
            f" Pass generate {remedy}, and put what you want in SamplingParams."
        )
    if config.output_scores and config.return_dict_in_generate:
        raise ValueError(
            "With this processor, output_scores would give each token a probability of 1. Pass generate"
            " output_logits=True instead, and compute_transition_scores its logits and normalize_logits=True."
        )
    if config.watermarking_config is not None:
        raise ValueError("This processor draws before a watermark applies. Pass watermarking_config=None.")
