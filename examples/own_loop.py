"""A speculative loop of your own, around the model of own_jax_model.py. It writes the engine's text."""

import jax
import jax.numpy as jnp
from own_jax_model import VOCAB, forward, init_cache, outputs, params

from tpu_spec import SamplingParams
from tpu_spec.proposers import NgramProposer
from tpu_spec.serving import SpeculativeLoop

run_model = jax.jit(forward)
loop = SpeculativeLoop(NgramProposer(), vocab_size=VOCAB, max_model_len=128, max_num_seqs=1)
cache = init_cache(1, 128 + 1)  # padding is written to the last entry
loop.add(0, [1, 2, 3], SamplingParams(temperature=0.8, seed=1, max_tokens=40))
while loop.is_running():
    inputs = loop.inputs()  # a chunk of the prompt, or the newest token and its drafts
    mask = jnp.arange(128 + 1) <= inputs.positions[:, :, None]
    logits, cache = run_model(params, inputs.token_ids, inputs.positions, cache, mask)
    loop.step(logits)  # verifies, rolls back and drafts again

print(loop.output(0))
assert loop.output(0) == outputs[0].token_ids
