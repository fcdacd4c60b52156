"""Installs each part of the plug-in. It starts no JAX back end, as that claims the TPU."""

import functools

from tpu_inference.logger import init_logger

from tpu_spec.integrations.vllm import admission, decode_loop, drafters, failures, heads, hosts, step, warm_up
from tpu_spec.integrations.vllm.fixes import grammars, input_batch, logprobs, ngram, preemption


@functools.cache
def apply() -> None:
    for part in (admission, hosts, step, failures, drafters, heads, decode_loop, warm_up):
        part.install()
    for fix in (grammars, input_batch, logprobs, ngram, preemption):
        fix.install()
    init_logger("tpu_inference.tpu_spec").info("Sampling and verification are done by tpu-spec.")
