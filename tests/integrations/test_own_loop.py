"""`SpeculativeLoop`, with a model that knows only the token before."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.engine import processes
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, recompile_guard, sample
from tpu_spec.proposers import NgramProposer, SuffixProposer
from tpu_spec.serving import SpeculativeLoop

VOCAB = 12
LOGITS = 3 * np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)
SIZES = {"vocab_size": VOCAB, "max_model_len": 48, "max_num_seqs": 2, "prefill_chunk_size": 4}


def plainly_sampled(prompt, params):
    meta = TPUSupportedSamplingMetadata.from_params([params], 1, VOCAB, prompt_token_ids=[prompt])
    tokens = list(prompt)
    for _ in range(params.max_tokens):
        tokens += sample(LOGITS[tokens[-1:]], meta, implementation="reference").token_ids.tolist()
        meta = meta.advance(tokens[-1:])
    return tokens[len(prompt) :]


def run(loop, most_steps=99):
    """Returns the number of steps."""
    num_steps = 0
    while loop.is_running() and num_steps < most_steps:
        loop.step(LOGITS[loop.inputs().token_ids])
        num_steps += 1
    return num_steps


@pytest.mark.slow
def test_requests_that_come_and_go_get_the_text_of_plain_sampling_and_share_only_by_salt():
    loop = SpeculativeLoop(SuffixProposer(store_tokens=512), **SIZES)
    first = [1, 2, 3, 4, 5, 6], SamplingParams(seed=1, max_tokens=30, frequency_penalty=0.3)
    second = [7], SamplingParams(seed=2, max_tokens=25, top_k=3)
    loop.add(0, *first)
    run(loop, most_steps=5)
    with recompile_guard():
        loop.add(1, *second)  # its prompt makes the first row wait
        run(loop)
    assert [loop.output(0), loop.output(1)] == [plainly_sampled(*first), plainly_sampled(*second)]

    def steps_of_first(cache_salt):
        loop.add(0, *first, cache_salt=cache_salt)
        num_steps = run(loop)
        assert loop.output(0) == plainly_sampled(*first)
        return num_steps

    alone, salted, salted_again, alone_again = map(steps_of_first, (None, "a", "a", None))
    assert salted_again < salted == alone == alone_again


def test_a_misuse_is_named():
    loop = SpeculativeLoop(NgramProposer(), **SIZES)
    with pytest.raises(ValueError, match="stop="):
        loop.add(0, [1], SamplingParams(stop=["x"]))
    with pytest.raises(ValueError, match="max_model_len=48"):
        loop.add(0, [1] * 48, SamplingParams())
    with pytest.raises(ValueError, match=r"inputs\(\)"):
        loop.step(LOGITS[None])
    loop.inputs()
    with pytest.raises(ValueError, match="logits has shape"):
        loop.step(LOGITS[None])
    loop.proposer.__dict__["reads_hidden_states"] = True
    with pytest.raises(ValueError, match="hidden="):
        loop.step(np.zeros((2, 5, VOCAB), np.float32))


@pytest.mark.slow
def test_the_example_writes_the_engines_text_in_under_30_lines():
    root = Path(__file__).parents[2]
    example = root / "examples" / "own_loop.py"
    assert len(example.read_text().splitlines()) < 30
    environment = processes.environment() | {"PYTHONPATH": os.fspath(root)}
    printed = subprocess.run(
        [sys.executable, example], env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    from_engine, _, from_loop = printed.stdout.splitlines()
    assert from_engine.startswith(from_loop + " in ")
