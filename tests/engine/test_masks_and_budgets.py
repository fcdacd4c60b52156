"""Sampling masks, thinking budgets and the logprobs of chosen ids, under speculation and preemption."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.twins import twin_of
from tpu_spec import Capacities, Engine, SamplingParams, ThinkingTags, recompile_guard
from tpu_spec.models import dense_cache_model
from tpu_spec.proposers import CachelessProposer, NgramProposer
from tpu_spec.serving import SpeculativeLoop

VOCAB, START, END = 150, [10], [11, 12, 13]
# A model of token pairs, so that a few lines of NumPy say what each output must be.
LOGITS = 2 * np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)
LOGITS[:, START + END] -= 30
OPTIONS = {"max_num_seqs": 4, "min_batch_bucket": 4, "max_model_len": 64, "num_blocks": 6, "num_steps": 2}
OPTIONS |= {"return_sampling_mask": True, "thinking_tags": (START, END), "prefill_chunk_size": 8}
OPTIONS |= {"capacities": Capacities(max_sampling_mask=100), "implementation": "xla"}


class GreedyGuess(CachelessProposer):
    """Drafts what the model would pick at a temperature of 0, and knows of no budget."""

    def guess(self, token_ids, lengths, num_speculative_tokens):
        best = jax.numpy.asarray(LOGITS.argmax(axis=1))
        last = token_ids[jax.numpy.arange(len(lengths)), lengths - 1]
        return jax.lax.scan(lambda x, _: (best[x], best[x]), last, length=num_speculative_tokens)[1].T


def model():
    def forward(params, token_ids, positions, cache, mask):
        return params[token_ids], cache

    def init_cache(batch_size, length):
        return jax.numpy.zeros((batch_size, length))

    return dense_cache_model(LOGITS, forward, init_cache, vocab_size=VOCAB, context_length=64)


@pytest.fixture(scope="module")
def compiled():
    engine = Engine(model(), proposer=GreedyGuess(), **OPTIONS)
    engine.precompile()
    return engine


@pytest.fixture
def engine(compiled):
    engine = twin_of(compiled)
    with recompile_guard():
        yield engine


def plain_loop():
    """One token a step."""
    tags = ThinkingTags(start=START, end=END)
    sizes = {"vocab_size": VOCAB, "max_model_len": 64, "max_num_seqs": 1, "num_speculative_tokens": 0}
    return SpeculativeLoop(None, thinking_tags=tags, **sizes)


def plain_text(prompt, params):
    loop = plain_loop()
    loop.add(0, prompt, params)
    while loop.is_running():
        loop.step(LOGITS[loop.inputs().token_ids])
    return loop.output(0)


def kept_set(previous, params):
    order = np.argsort(-LOGITS[previous])[: params.top_k if params.temperature else 1]
    weights = np.exp(LOGITS[previous, order].astype(float) / (params.temperature or 1))
    return sorted(order[np.cumsum(weights) - weights < params.top_p * weights.sum()].tolist())


@pytest.mark.slow
def test_each_token_has_its_kept_set_through_drafts_and_preemption(engine):
    filters = [
        {"temperature": 0},
        {"top_k": 16},
        {"top_k": 100},
        {"top_k": 70, "top_p": 0.8, "temperature": 0.6},
    ]
    params = [SamplingParams(seed=1, max_tokens=40, **fields) for fields in filters]
    updates = list(engine.stream([[20]] * 4, params))
    for index, one in enumerate(params):
        own = [update for update in updates if update.request_id == index]
        output = own[-1].output
        assert output.sampling_mask == [kept_set(token, one) for token in [20, *output.token_ids[:-1]]]
        assert [mask for update in own for mask in update.sampling_mask] == output.sampling_mask
        assert sum(output.accepted_by_position) > 0
    assert engine.stats().num_preemptions > 0


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "width"), [(15, 16), (17, 64), (100, 100)])
def test_the_host_copies_only_as_much_of_a_mask_as_is_used(engine, monkeypatch, top_k, width):
    copied, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: copied.append(x) or device_get(x))
    engine.generate([[20]], SamplingParams(top_k=top_k, max_tokens=1))
    leaves = jax.tree.leaves(copied[:-1])  # the last is the idle call that was dispatched ahead
    assert sum(x.shape[-1] for x in leaves if x.ndim == 4) == width


@pytest.mark.slow
def test_a_request_that_could_pass_the_masks_capacity_is_refused(engine):
    for fields in ({}, {"top_p": 0.5}, {"top_k": 101}, {"top_k": -1, "min_p": 0.5}):
        with pytest.raises(ValueError, match="top_k from 1 to 100"):
            engine.add_request(0, [20], SamplingParams(**fields))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.4])
def test_a_budget_that_ends_inside_accepted_drafts_gives_the_text_of_plain_sampling(compiled, temperature):
    """With four drafts a step, these budgets end at each place of a step, and before the first."""
    engine, prompt, budgets = twin_of(compiled), [20, *START, 21], range(12)
    base = SamplingParams(seed=1, temperature=temperature, top_k=9, max_tokens=40)
    params = [dataclasses.replace(base, thinking_token_budget=budget) for budget in budgets]
    with recompile_guard():
        free, *outputs = engine.generate([prompt] * 13, [base, *params])
    assert (free.accepted_by_position[3] > 0, engine.stats().num_preemptions > 0) == (True, True)
    for budget, one, output in zip(budgets, params, outputs, strict=True):
        count = max(budget - 1, 0)  # the prompt has used one
        assert output.token_ids[: count + 3] == free.token_ids[:count] + END
        assert output.sampling_mask[count : count + 3] == [[token] for token in END]
        assert output.token_ids == plain_text(prompt, one)


@pytest.mark.slow
def test_a_request_that_restarts_inside_the_end_tag_finishes_it(engine):
    params = SamplingParams(temperature=0, max_tokens=12, thinking_token_budget=0)
    (expected,), lengths = engine.generate([START], params), [0]
    engine.add_request(0, START, params, grammar=AnyToken())
    while engine.has_unfinished_requests():
        updates = engine.step()
        lengths.append(lengths[-1] + sum(len(update.token_ids) for update in updates))
        engine.reset_prefix_cache()
    assert {1, 2} & {*lengths}
    assert updates[-1].output.token_ids == expected.token_ids
    assert expected.token_ids[:3] == END


class AnyToken:
    """Makes the engine take one step a call."""

    def fill_bitmasks(self, draft_token_ids, bitmasks):
        pass

    def accept(self, token_ids):
        pass


@pytest.mark.slow
def test_an_entrys_top_holds_the_ids_that_were_named(engine):
    ids, logprobs = [77, 3, 12], np.array(jax.device_get(LOGITS), float)
    logprobs -= np.log(np.exp(logprobs).sum(axis=1, keepdims=True))
    base = SamplingParams(seed=2, temperature=0.4, top_k=9, max_tokens=40)
    params = [dataclasses.replace(base, logprob_token_ids=ids, n=3), dataclasses.replace(base, logprobs=2)]
    named, best = engine.generate([[20]] * 2, params)
    assert (engine.stats().num_preemptions > 0, named.token_ids) == (True, best.token_ids)
    for sample in named.outputs:
        for previous, token, entry in zip([20, *sample.token_ids], sample.token_ids, sample.logprobs):  # noqa: B905
            assert [*entry.top] == ids
            assert [entry.logprob, *entry.top.values()] == pytest.approx(
                logprobs[previous, [token, *ids]], abs=1e-4
            )
    assert [*best.logprobs[0].top] == np.argsort(-logprobs[20])[:2].tolist()


@pytest.mark.slow
def test_a_group_shares_its_prefill_on_a_model_with_a_dense_cache(engine):
    params = [SamplingParams(seed=seed, top_k=9, max_tokens=4) for seed in range(4)]
    engine.generate([[*range(20, 54)]] * 4, params)
    assert (engine.stats().num_prefill_tokens, engine.stats().num_cached_tokens) == (34 + 3 * 2, 3 * 32)


def test_the_tags_come_from_the_tokenizer_or_the_option_and_a_budget_needs_them(tmp_path, target):
    settings = json.loads((tiny.write_model(tmp_path) / "tokenizer_config.json").read_text())
    added = {"259": {"content": "<think>"}, "260": {"content": "</think>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
    assert Engine.from_pretrained(tmp_path).thinking_tags == ThinkingTags(start=[259], end=[260])
    engine = Engine.from_pretrained(target, thinking_tags=["[a]", [5, 6]])
    assert (engine.tokenizer.decode(engine.thinking_tags.start), engine.thinking_tags.end) == ("[a]", (5, 6))
    for engine in (Engine.from_pretrained(target), Engine.from_pretrained(tmp_path, thinking_tags=())):
        with pytest.raises(ValueError, match="thinking_token_budget needs thinking_tags"):
            engine.add_request(0, [5], SamplingParams(thinking_token_budget=0))
    for tags in ("<a>", ["a"], ["a", ""], ["a", "a"], [[1], [tiny.VOCAB]], [1, 2]):
        with pytest.raises(ValueError, match="thinking_tags"):
            Engine.from_pretrained(target, thinking_tags=tags)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 0},
        {"skip_special_tokens": False},
        {"include_stop_str_in_output": True},
        {"bad_words": ["a"]},
        {"truncate_prompt_tokens": 1},
        {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
    ],
)
def test_a_loop_names_what_it_cannot_honour(fields):
    loop = SpeculativeLoop(NgramProposer(), vocab_size=VOCAB, max_model_len=8)
    with pytest.raises(ValueError, match=next(iter(fields))):
        loop.add(0, [1], SamplingParams(**fields))


@pytest.mark.slow
def test_a_loop_follows_a_trace_and_scores_the_ids_that_were_named():
    loop = plain_loop()
    loop.add(0, [20], SamplingParams(trace_decode_token_ids=[5, 6], logprob_token_ids=[9, 8]))
    results = [loop.step(LOGITS[loop.inputs().token_ids]) for _ in range(2)]
    assert (loop.output(0), results[1].logprobs.top_token_ids[0, 0, :3].tolist()) == ([5, 6], [9, 8, -1])
    difference = np.subtract(*results[1].logprobs.top_logprobs[0, 0, :2].tolist())
    assert difference == pytest.approx(LOGITS[5, 9] - LOGITS[5, 8], abs=1e-4)
