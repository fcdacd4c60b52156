"""Installs each part of the plug-in. It starts no JAX back end, as that claims the TPU."""

import functools

from tpu_inference.logger import init_logger

from tpu_spec.integrations.vllm import (
    admission,
    decode_loop,
    drafters,
    failures,
    heads,
    hosts,
    modes,
    outputs,
    prompt_logprobs,
    step,
    warm_up,
)
from tpu_spec.integrations.vllm.fixes import (
    eagle_warm_up,
    grammars,
    input_batch,
    ngram,
    placement,
    preemption,
    scored_prompts,
)


@functools.cache
def apply() -> None:
    of_a_step = (step, outputs, prompt_logprobs, failures, drafters, decode_loop)
    for part in (modes, admission, hosts, *of_a_step, heads, warm_up):
        part.install()
    for fix in (eagle_warm_up, grammars, input_batch, ngram, placement, preemption, scored_prompts):
        fix.install()
    init_logger("tpu_inference.tpu_spec").info("Sampling and verification are done by tpu-spec.")
