"""Several samples, prefix caching, prompt logprobs and weight updates."""

import dataclasses
import tracemalloc
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engine import tiny
from tests.engine.twins import twin_of
from tpu_spec import Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime.intake import seed_of_sample
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.runner import Runner

pytestmark = pytest.mark.slow

PROMPT = np.random.default_rng(0).integers(3, tiny.VOCAB, 1000).tolist()
# The bias makes the head right often enough for its counts to show a wrong cache.
PARAMS = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logit_bias={3: 6, 6: 6, 9: 6})
OPTIONS = {"max_num_seqs": 8, "min_batch_bucket": 8, "max_model_len": 1100, "num_blocks": 100, "num_steps": 2}
OPTIONS |= {"num_speculative_tokens": 2, "prefill_chunk_size": 100, "max_prefill_seqs": 4, "dtype": "float32"}


@pytest.fixture(scope="module")
def compiled(target, head):
    engine = Engine.from_pretrained(target, draft=head, **OPTIONS)
    engine.precompile()
    return engine


@pytest.fixture
def engine(compiled):
    return twin_of(compiled)


def finish(engine):
    """Returns the output of the one request."""
    while not (outputs := [update.output for update in engine.step() if update.output]):
        pass
    return outputs[0]


def alone(engine, prompts, params):
    uncached = twin_of(engine, enable_prefix_caching=False)
    outputs = [uncached.generate([prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)]
    assert uncached.stats().num_prefill_tokens == sum(map(len, prompts))
    return outputs


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_8_samples_share_one_prefill(engine, enable_prefix_caching):
    engine = twin_of(engine, enable_prefix_caching=enable_prefix_caching)
    (output,) = engine.generate([PROMPT], dataclasses.replace(PARAMS, n=8))
    assert engine.stats().num_prefill_tokens == 1000 + 7 * 8
    params = [dataclasses.replace(PARAMS, seed=seed_of_sample(1, index)) for index in range(8)]
    expected = alone(engine, [PROMPT] * 3, [PARAMS, params[1], params[7]])
    assert [output.outputs[index] for index in (0, 1, 7)] == [one.outputs[0] for one in expected]
    assert dataclasses.replace(output, outputs=output.outputs[:1]) == expected[0]
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 8


def test_samples_share_their_requests_lists(engine):
    stops, ids = [f"stop {i}" for i in range(200)], range(tiny.VOCAB)

    def bytes_held(n, **fields):
        params = SamplingParams(n=n, **fields)
        tracemalloc.start()
        engine.add_request(object(), PROMPT, params)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held

    plain = bytes_held(100)
    with_lists = bytes_held(100, stop=stops, allowed_token_ids=ids, logit_bias=dict.fromkeys(ids[:100], 1))
    assert with_lists - plain < 100 * len(stops) * 2  # a pointer for each pair would take four times that


def test_no_two_samples_of_neighbouring_seeds_share_a_seed():
    assert (
        len({seed_of_sample(seed, index) % 2**64 for seed in range(-64, 64) for index in range(64)}) == 8192
    )
    assert seed_of_sample(-1, 3) == seed_of_sample(2**64 - 1, 3)  # one seed, as for the sampler


def test_8_requests_that_are_submitted_together_share_their_prefix(engine):
    prompts = [PROMPT + [index] * index for index in range(8)]
    outputs = engine.generate(prompts, PARAMS)
    stats = engine.stats()
    assert (stats.num_prefill_tokens, stats.num_cached_tokens) == (1000 + 7 * 8 + 28, 7 * 992)
    assert (outputs[::3], stats.num_free_blocks) == (alone(engine, prompts[::3], [PARAMS] * 3), 100)


def test_a_block_is_shared_only_with_the_token_after_it_and_an_answer_is_cached_too(engine):
    (first,) = engine.generate([PROMPT[:40]], PARAMS)
    prompts = [[*PROMPT[:32], 1, 2], [*PROMPT[:33], 1], [*PROMPT[:40], *first.token_ids, 1]]
    for prompt, num_cached in zip(prompts, [16, 32, 48], strict=True):
        before = engine.stats().num_cached_tokens
        assert engine.generate([prompt], PARAMS) == alone(engine, [prompt], [PARAMS])
        assert engine.stats().num_cached_tokens - before == num_cached


def test_extra_inputs_and_a_model_that_has_not_opted_in_are_not_cached(engine):
    embeds = np.random.default_rng(0).normal(size=(40, tiny.WIDTH))
    inputs = [None, {"prompt_embeds": embeds}, {"prompt_embeds": -embeds}]
    outputs = engine.generate([PROMPT[:40]] * 3, SamplingParams(seed=1, max_tokens=9), extra_inputs=inputs)
    assert (engine.stats().num_cached_tokens, len({tuple(x.token_ids) for x in outputs})) == (0, 3)
    own = twin_of(engine, model_fields={"supports_prefix_caching": False})
    own.generate([PROMPT[:40]] * 2, dataclasses.replace(PARAMS, n=2))
    assert own.stats().num_prefill_tokens == 160


def test_short_prompts_share_a_prefill_pass(engine, monkeypatch):
    prompts, passes, prefill = [PROMPT[start : start + 20] for start in range(8)], [], Runner.prefill
    expected = alone(engine, prompts, [PARAMS] * 8)
    monkeypatch.setattr(Runner, "prefill", lambda *args: passes.append(len(args[1])) or prefill(*args))
    assert (engine.generate(prompts, PARAMS), passes) == (expected, [4, 4])


def test_the_engines_seed_makes_unseeded_requests_repeatable(engine):
    def texts(seed):
        outputs = twin_of(engine, seed=seed).generate([[5]] * 2, SamplingParams(n=2, max_tokens=8))
        return {tuple(sample.token_ids) for output in outputs for sample in output.outputs}

    assert texts(0) == texts(0)
    assert len(texts(0) | texts(1) | texts(-1) | texts(None) | texts(None)) == 20


def test_streamed_logprobs_add_up_to_the_outputs(engine):
    updates = list(engine.stream([[5]], dataclasses.replace(PARAMS, n=2, logprobs=2)))
    assert [update.output is not None for update in updates].index(True) == len(updates) - 1 > 4
    for index, sample in enumerate(updates[-1].output.outputs):
        assert [x for update in updates if update.index == index for x in update.logprobs] == sample.logprobs


def test_prompt_logprobs_equal_transformers_across_chunks_a_cached_prefix_and_preemption(engine, target):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    engine.generate([PROMPT[:500]], PARAMS)
    prompts = [[7], PROMPT[500:520], PROMPT[600:630], PROMPT[:130], PROMPT]
    params = [dataclasses.replace(PARAMS, prompt_logprobs=top, n=2) for top in (1, 0, 2, 1, 3)]
    outputs = engine.generate(prompts[:-1], params[:-1])
    # It is preempted with 800 positions read and the rest in flight, and then finds its own blocks again.
    engine.add_request(0, PROMPT, dataclasses.replace(params[-1], n=1))
    engine.step(), engine.step()
    before = engine.stats().num_cached_tokens
    engine._scheduler._requeue(engine._scheduler._running[0])
    outputs.append(finish(engine))
    assert engine.stats().num_cached_tokens - before == 800
    for prompt, one, output in zip(prompts, params, outputs, strict=True):
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1).detach().numpy()
        assert output.prompt_logprobs[0] is None
        for token, entry, row in zip(prompt[1:], output.prompt_logprobs[1:], expected, strict=True):
            assert entry.logprob == pytest.approx(row[token], abs=1e-3)
            assert (row > row[token] + 1e-3).sum() < entry.rank <= (row > row[token] - 1e-3).sum()
            best = np.sort(row)[::-1][: one.prompt_logprobs]
            np.testing.assert_allclose([[*entry.top.values()], row[[*entry.top]]], [best, best], atol=1e-3)


def test_updated_weights_serve_like_a_new_engine_without_a_compile(engine, tmp_path, target):
    torch = pytest.importorskip("torch")
    folder, prompts = tiny.write_model(tmp_path, seed=5), [PROMPT[:50]]
    params = load_pretrained(folder, None, None, "float32").model.params
    old, new = engine.generate(prompts, PARAMS), twin_of(engine, params).generate(prompts, PARAMS)
    assert old[0].token_ids != new[0].token_ids
    stored = load_file(folder / "model.safetensors")
    state_dict = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in stored.items()}
    with record_compiles() as compiles:
        for weights in (folder, params, jax.device_get(params), state_dict):
            engine.update_weights(weights)
            assert engine.generate(prompts, PARAMS) == new
            engine.update_weights(target)
            assert engine.generate(prompts, PARAMS) == old
    assert compiles == []


def test_a_running_request_goes_on_under_the_new_weights(engine, tmp_path):
    engine.add_request(0, PROMPT[:50], PARAMS)
    start = [token for _ in range(2) for update in engine.step() for token in update.token_ids]
    engine.update_weights(tiny.write_model(tmp_path, seed=5))
    output = finish(engine)
    (rest,) = engine.generate([PROMPT[:50] + start], dataclasses.replace(PARAMS, max_tokens=24 - len(start)))
    assert (len(start) > 1, output.token_ids) == (True, start + rest.token_ids)


@pytest.mark.parametrize("num_steps", [1, 2, 4])
def test_an_update_scores_the_whole_prompt_again(engine, tmp_path, num_steps):
    """After one step nothing has been read, after two 800 positions, and after four tokens too."""
    params = dataclasses.replace(PARAMS, prompt_logprobs=0)
    engine.add_request(0, PROMPT, params)
    for _ in range(num_steps):
        engine.step()
    engine.update_weights(tiny.write_model(tmp_path, seed=5))
    assert_same_scores(finish(engine), engine.generate([PROMPT], params)[0])


def test_an_update_scores_the_prompt_again_after_the_first_sample_has_ended(engine, tmp_path):
    (whole,) = engine.generate([PROMPT[:50]], SamplingParams(seed=1, max_tokens=1))
    params = SamplingParams(seed=1, n=2, max_tokens=24, prompt_logprobs=0, stop_token_ids=whole.token_ids)
    engine.add_request(0, PROMPT[:50], params)
    engine.step(), engine.step()
    assert (engine.stats().num_finished["stop"], engine.stats().num_running) == (1, 1)
    engine.update_weights(tiny.write_model(tmp_path, seed=5))
    assert_same_scores(finish(engine), engine.generate([PROMPT[:50]], params)[0])


def assert_same_scores(*outputs):
    actual, expected = ([entry.logprob for entry in output.prompt_logprobs[1:]] for output in outputs)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "restart", ["update_weights", pytest.param("reset_prefix_cache", marks=pytest.mark.exhaustive)]
)
def test_a_restart_after_every_step_starves_no_request(engine, restart):
    """The long prompt needs more passes than a usual round has, and the short one waits for its blocks."""
    prompts, outputs = [PROMPT, PROMPT[:5], PROMPT[::-1]], {}
    expected = engine.generate(prompts, PARAMS)
    weights = engine._runner.programs.unflatten(engine._runner.weights).target
    for index, prompt in enumerate(prompts):
        engine.add_request(index, prompt, PARAMS)
    for _ in range(30):
        outputs |= {update.request_id: update.output.token_ids for update in engine.step() if update.output}
        getattr(engine, restart)(*[weights] * (restart == "update_weights"))
    assert outputs == {index: output.token_ids for index, output in enumerate(expected)}


def test_a_new_drafter_changes_the_steps_and_not_the_text(engine, head, tmp_path):
    (old,) = engine.generate([PROMPT[:50]], PARAMS)
    engine.update_weights(draft=tiny.save(tmp_path, *tiny.eagle3_head(seed=2)))
    (new,) = engine.generate([PROMPT[:50]], PARAMS)
    assert (new.token_ids, new.accepted_by_position != old.accepted_by_position) == (old.token_ids, True)
    engine.update_weights(draft=engine._runner.step.proposer.params)
    assert engine.generate([PROMPT[:50]], PARAMS) == [old]


def test_weights_that_do_not_fit_are_refused_by_name_and_change_nothing(engine, tmp_path):
    expected, good = engine.generate([PROMPT[:50]], PARAMS), tiny.write_model(tmp_path / "good", seed=5)
    params = load_pretrained(good, None, None, "float32").model.params
    other_head = tiny.save(tmp_path / "head", *tiny.eagle3_head(eagle_aux_hidden_state_layer_ids=[0, 1, 1]))
    for weights, draft, named in [
        (None, None, "needs"),
        (params._replace(final_norm=np.zeros(3, np.float32)), None, r"final_norm is float32\[3\]"),
        (params._replace(final_norm=np.zeros(tiny.WIDTH, np.float16)), None, "final_norm is float16"),
        (params._replace(blocks=params.blocks[:1]), None, r"blocks\[1\].* is missing"),
        (params._replace(blocks=params.blocks * 2), None, r"blocks\[2\].* is not among"),
        (tiny.without(load_file(good / "model.safetensors"), "model.norm.weight"), None, "model.norm"),
        (tiny.write_model(tmp_path / "rope", rope_theta=9.0), None, "rope"),
        (good, other_head, "eagle_aux_hidden_state_layer_ids"),
    ]:
        with pytest.raises(ValueError, match=named):
            engine.update_weights(weights, draft=draft)
    assert (engine.generate([PROMPT[:50]], PARAMS), engine.stats().num_cached_tokens) == (expected, 48)


@pytest.mark.parametrize("weights", ["keep", "offload"])
def test_a_request_sleeps_with_its_engine_and_goes_on_without_a_compile(engine, weights):
    (expected,) = engine.generate([PROMPT[:50]], PARAMS)
    engine.add_request(0, PROMPT[:50], PARAMS)
    engine.step(), engine.step()
    cache = weakref.ref(jax.tree.leaves(engine._runner._state.target_cache)[0])
    with record_compiles() as compiles:
        engine.sleep(weights=weights)
        assert cache() is None
        with pytest.raises(RuntimeError, match="asleep"):
            engine.step()
        engine.wake_up()
        assert (finish(engine).token_ids, compiles) == (expected.token_ids, [])
    engine.sleep(weights=weights)
    with pytest.raises(RuntimeError, match="asleep"):
        engine.generate([[5]], PARAMS)
    assert not engine.has_unfinished_requests()


def test_each_token_says_which_update_it_was_drawn_under(engine, target, head):
    engine.add_request(0, PROMPT[:50], PARAMS)
    streamed, expected = [], []
    for version in range(24):
        for update in engine.step():
            streamed += update.weights_versions
            expected += [version] * len(update.token_ids)
        if not engine.has_unfinished_requests():
            break
        engine.update_weights(target)
    assert streamed == expected == update.output.weights_versions
    engine.update_weights(draft=head)
    assert engine.weights_version == version > 2


def test_outputs_carry_their_seed_their_total_logprob_and_their_stop_token(engine):
    params = SamplingParams(n=2, max_tokens=8, logprobs=0, ignore_eos=True)
    for sample in engine.generate([[5]], params)[0].outputs:
        (again,) = engine.generate([[5]], dataclasses.replace(params, n=1, seed=sample.seed))
        assert (again.token_ids, sample.stop_reason) == (sample.token_ids, None)
        assert sample.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in sample.logprobs))
    ended = [SamplingParams(allowed_token_ids=[x], stop_token_ids=[7]) for x in (7, tiny.EOS)]
    outputs = engine.generate([[5]] * 2, ended)
    assert [(x.finish_reason, x.stop_reason, x.cumulative_logprob) for x in outputs] == [
        ("stop", 7, None),
        ("stop", None, None),
    ]
