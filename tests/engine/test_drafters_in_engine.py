"""Suffix lookup, block drafters and the hybrid inside `Engine`: their drafts, text and distribution."""

import functools
import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from tests.engine.plain_dflash import DRAFTERS, transformers_model
from tests.engine.test_engine import assert_same_outputs, mixed_requests, steps_saved
from tests.engine.test_suffix import plain_match
from tests.engine.tiny import VOCAB
from tpu_spec import Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.proposers import Proposer
from tpu_spec.runtime.loading import load_pretrained

pytestmark = pytest.mark.slow
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)

DSPARK = DRAFTERS["speculators, DSpark"]
SURE_MATCH = 2  # so that short texts are drafted from both sources
OPTIONS = {
    "max_num_seqs": 4,
    "min_batch_bucket": 4,
    "max_model_len": 64,
    "prefill_chunk_size": 4,
    "block_size": 4,
    "num_steps": 2,
    "num_blocks": 24,
    "num_speculative_tokens": 3,
}


class Recorder(Proposer):
    """While `steps` is a list, it gets each sequence that was drafted for, its drafts and their logits."""

    def __init__(self, proposer):
        self.params, self.aux_layers = proposer.params, proposer.aux_layers
        self._proposer, self.steps = proposer, None

    def cache_shape(self, num_blocks, block_size):
        return self._proposer.cache_shape(num_blocks, block_size)

    def propose(self, params, cache, step, sampler):
        drafts, cache = self._proposer.propose(params, cache, step, sampler)
        jax.debug.callback(self._record, step.token_ids, step.next_position + 1, drafts)
        return drafts, cache

    def _record(self, token_ids, lengths, drafts):
        if self.steps is None:
            return
        token_ids, lengths, drafts = jax.tree.map(np.array, (token_ids, lengths, drafts))
        for row, proposed in enumerate(drafts.token_ids):
            if proposed := proposed[proposed >= 0].tolist():
                logits = None if drafts.logits is None else drafts.logits[row, : len(proposed)]
                self.steps.append((token_ids[row, : lengths[row]].tolist(), proposed, logits))


def recording_engine(target, draft, **options):
    settings = {"sure_match": SURE_MATCH} if isinstance(draft, list) else None
    model, proposer, *_ = load_pretrained(target, draft, settings, "float32")
    recorder = Recorder(proposer)
    return Engine(model, proposer=recorder, **OPTIONS | options), recorder


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    dspark = DSPARK.save(tmp_path_factory.mktemp("dspark"))
    dflash = DRAFTERS["z-lab, sliding"].save(tmp_path_factory.mktemp("dflash"))
    return {"suffix": "suffix", "dflash": dflash, "dspark": dspark, "hybrid": ["suffix", dspark]}


@pytest.fixture(scope="module")
def recording(target, drafts):
    return functools.cache(lambda name, method: recording_engine(target, drafts[name], method=method))


def test_drafts_after_rejections_preemption_and_lookups_equal_drafts_from_scratch(target, recording):
    engine, recorder = recording("hybrid", "rejection")
    favoured, rng = [3, 6, 9, 12], np.random.default_rng(0)
    fields = {"max_tokens": 30, "temperature": 2, "logit_bias": dict.fromkeys(favoured, 30)}
    prompts = [rng.integers(20, 200, length).tolist() for length in (9, 14, 2, 7)]
    recorder.steps = steps = []
    outputs = engine.generate(prompts, [SamplingParams(seed=seed, **fields) for seed in range(4)])
    jax.effects_barrier()
    recorder.steps, num_looked_up = None, 0
    for sequence, proposed, logits in steps:
        length, continuation = plain_match(sequence, 24, len(proposed))
        if length >= SURE_MATCH:
            num_looked_up += 1
            assert proposed == continuation
            np.testing.assert_array_equal(np.exp(logits), np.eye(VOCAB)[proposed])
        else:
            expected = DSPARK.draft_logits(target, sequence, proposed) + 30 * np.isin(range(VOCAB), favoured)
            np.testing.assert_allclose(logits, expected, atol=5e-4)
    assert 10 < num_looked_up < len(steps) - 10
    assert engine.stats().num_preemptions > 0
    accepted, drafted = (
        np.sum([getattr(output, f"{name}_by_position") for output in outputs], axis=0)
        for name in ("accepted", "drafted")
    )
    assert 0 < accepted[2] < accepted[0] < drafted[0]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        (name, method) if (name, method) == ("hybrid", "rejection") else exhaustive(name, method)
        for name in ("hybrid", "suffix", "dflash", "dspark")
        for method in ("rejection", "block")
    ],
)
def test_whole_sequences_keep_the_targets_distribution(target, recording, name, method):
    torch, prompt, tokens, count = pytest.importorskip("torch"), [9, 3, 6, 6], [3, 6], 300
    sequences = list(itertools.product(range(2), repeat=5))
    input_ids = torch.tensor([prompt + [tokens[i] for i in sequence] for sequence in sequences])
    logits = transformers_model(target)(input_ids).logits[:, len(prompt) - 1 : -1, tokens].double().numpy()
    engine, _ = recording(name, method)
    fields = {"allowed_token_ids": tokens, "max_tokens": 5, "temperature": 2}
    outputs = engine.generate(
        [prompt] * count, [SamplingParams(seed=seed, **fields) for seed in range(count)]
    )
    codes = [sequences.index(tuple(map(tokens.index, output.token_ids))) for output in outputs]

    def p_value(logits):
        steps = np.take_along_axis(
            special.softmax(logits / 2, axis=-1), np.array(sequences)[:, :, None], axis=2
        )
        tables = np.stack([np.bincount(codes, minlength=32), steps.prod(axis=(1, 2)) * count])
        is_rare = tables[1] < 5
        tables = np.column_stack([tables[:, ~is_rare], tables[:, is_rare].sum(axis=1)])
        return stats.chisquare(*tables[:, tables[1] > 0]).pvalue

    assert p_value(logits) > 1e-3
    assert p_value(logits + np.array([1, 0])) < 1e-4  # a planted bias would show
    assert steps_saved(outputs) > count // 2


@pytest.fixture(scope="module")
def requests_and_outputs(target):
    prompts, params = mixed_requests(12, seed=0)
    return prompts, params, Engine.from_pretrained(target, **OPTIONS).generate(prompts, params)


@pytest.mark.parametrize(
    ("name", "width"),
    [("hybrid", 3), *(exhaustive(name, 3) for name in ("suffix", "dflash", "dspark"))],
)
def test_seeded_text_is_the_same_as_without_a_drafter(target, drafts, requests_and_outputs, name, width):
    prompts, params, expected = requests_and_outputs
    engine = Engine.from_pretrained(target, draft=drafts[name], **OPTIONS | {"num_speculative_tokens": width})
    engine.precompile()
    with record_compiles() as compiles, jax.transfer_guard("disallow"):
        outputs = engine.generate(prompts, params)
    assert_same_outputs(outputs, expected)
    assert compiles == []
    assert steps_saved(outputs) > 5
