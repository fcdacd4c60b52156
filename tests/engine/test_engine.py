"""Generation end to end, on tiny float32 models."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import stats

from tests import oracle
from tests.engine import tiny
from tests.engine.codegen import optimisation_level
from tests.engine.twins import twin_of
from tests.sampler.harness import random_request
from tpu_spec import Capacities, Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime import programs
from tpu_spec.runtime.config import EngineConfig

LIMIT = 64
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@functools.cache
def engine_for(model, draft=None, **options):
    defaults = {
        "dtype": "float32",
        "max_num_seqs": 2,
        "max_model_len": LIMIT,
        "prefill_chunk_size": 8,
        "block_size": 4,
    }
    return Engine.from_pretrained(model, draft=draft, **defaults | options)


@pytest.fixture(scope="module", autouse=True)
def _release_engines():
    yield
    engine_for.cache_clear()


@pytest.fixture
def plain(target):
    return engine_for(target)


@pytest.fixture
def speculating(target, drafter):
    engine = engine_for(target, drafter, max_num_seqs=3)
    with optimisation_level(1):  # it serves hundreds of requests
        engine.precompile()
    return engine


def mixed_requests(count, seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(3, 12, rng.integers(1, 40)).tolist() for _ in range(count)]
    params = [random_request(rng, tiny.VOCAB, max_tokens=rng.integers(8, 40)) for _ in range(count)]
    everything = SamplingParams(
        temperature=0.8,
        top_k=50,
        top_p=0.95,
        min_p=0.01,
        seed=-3,
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=-0.5,
        logit_bias={70: 4, 71: 4, 72: 3},
        allowed_token_ids=range(200),
        bad_words_token_ids=[[70, 71], [71, 71, 70], [9]],
        min_tokens=12,
        max_tokens=40,
        stop_token_ids=[72],
        stop=["ddd"],
        ignore_eos=True,
        logprobs=3,
    )
    repetitive = SamplingParams(temperature=0.8, top_p=0.95, seed=1, logit_bias={3: 7, 6: 7})
    return prompts, [everything, repetitive, *params[2:]]


def assert_same_outputs(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.token_ids, got.text, got.finish_reason) == (
            wanted.token_ids,
            wanted.text,
            wanted.finish_reason,
        )
        for got_entry, wanted_entry in zip(got.logprobs or (), wanted.logprobs or (), strict=True):
            assert got_entry.logprob == pytest.approx(wanted_entry.logprob, abs=1e-4)
            assert got_entry.top == pytest.approx(wanted_entry.top, abs=1e-4)


def steps_saved(outputs):
    return sum(len(output.token_ids) - output.num_target_steps for output in outputs)


@pytest.mark.usefixtures("speculating")  # the first case
@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("drafter", {"max_num_seqs": 3}),
        pytest.param("drafter", {"num_speculative_tokens": 1, "max_num_seqs": 1}, marks=pytest.mark.slow),
        pytest.param("ngram", {"num_speculative_tokens": 1, "max_num_seqs": 1}, marks=pytest.mark.slow),
        pytest.param("ngram", {}, marks=pytest.mark.slow),
        pytest.param("head", {}, marks=pytest.mark.slow),
        pytest.param("ngram", {"implementation": "pallas", "max_num_seqs": 1}, marks=pytest.mark.slow),
    ],
)
def test_seeded_requests_do_not_depend_on_speculation_or_on_their_batch(
    request, target, plain, draft, options
):
    prompts, params = mixed_requests(12, seed=0)
    alone = [plain.generate([prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)]
    engine = engine_for(target, draft if draft == "ngram" else request.getfixturevalue(draft), **options)
    engine.precompile()
    with record_compiles() as compiles:
        outputs = engine.generate(prompts, params)
    assert_same_outputs(outputs, alone)
    assert (steps_saved(alone), compiles) == (0, [])
    assert steps_saved(outputs) > 5


def test_200_mixed_requests_cause_no_compile_and_no_implicit_transfer(speculating):
    prompts, params = mixed_requests(200, seed=1)
    with record_compiles() as compiles, jax.transfer_guard("disallow"):
        outputs = speculating.generate(prompts, params)
    assert compiles == []
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    with record_compiles() as compiles:
        jax.jit(lambda x: x + 1)(1)
    assert len(compiles) == 1


def test_decoding_copies_nothing_to_the_device_while_the_batch_stays_the_same(target):
    updates = engine_for(target).stream([[5, 6]], dataclasses.replace(GREEDY, max_tokens=60))
    next(updates)
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        assert len(list(updates)) > 5


@pytest.mark.parametrize(
    ("platform", "num_weights", "widths"),
    [
        ("cpu", 10**8, {1: 64}),
        ("tpu", 10**8, {1: 512, 8: 64}),
        ("gpu", 10**9, {1: 512, 8: 64}),
        ("gpu", 10**8, {1: 1024, 16: 64}),
    ],
)
def test_the_prefill_suits_the_device_and_the_model(plain, platform, num_weights, widths):
    halves = [jax.ShapeDtypeStruct((num_weights // 200, 100), jnp.bfloat16)] * 2
    model = dataclasses.replace(plain._runner.step.target, params=halves)
    config = EngineConfig(max_num_seqs=32, max_model_len=LIMIT)
    assert config.for_model(model, platform).prefill_widths == widths


def test_the_spacers_of_a_gpu_change_no_text_and_go_with_the_caches(plain, monkeypatch):
    expected, engine = plain.generate([[5, 6]], GREEDY), twin_of(plain)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        engine._runner._executables = engine._runner._executables | {
            "start": engine._runner.programs["start"].compile()
        }

    def num_spacers():
        return sum(x.dtype == np.uint8 and x.size >= 1 << 16 for x in jax.live_arrays())

    before = num_spacers()
    assert engine.generate([[5, 6]], GREEDY) == expected
    assert num_spacers() - before == len(programs._GPU_GAP_BYTES)  # one of each pair
    engine.sleep()
    assert num_spacers() == before


def test_tokens_and_logprobs_follow_the_model_and_the_history(target, speculating):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    prompts, params = mixed_requests(12, seed=2)
    for prompt, request, output in zip(prompts, params, speculating.generate(prompts, params), strict=True):
        logits = (
            reference(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 :].detach().numpy()
        )
        for i, token in enumerate(output.token_ids):
            history = {"prompt": prompt, "output": output.token_ids[:i], "eos": [tiny.EOS]}
            assert oracle.probabilities(logits[i], request, slack=1e-4, **history)[token] > 0
            if request.logprobs is not None:
                assert output.logprobs[i].logprob == pytest.approx(
                    oracle.log_softmax(logits[i])[token], abs=2e-4
                )
                assert len(output.logprobs[i].top) == request.logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["coupled", pytest.param("rejection", marks=pytest.mark.exhaustive), "block"]
)
def test_a_model_drafting_for_itself_has_every_draft_accepted(target, method):
    engine = engine_for(target, target, method=method, max_num_seqs=1)
    for fields in ({}, {"top_p": 0.9, "top_k": 40, "frequency_penalty": 1}):
        (output,) = engine.generate(
            [list(range(3, 14))], SamplingParams(seed=4, max_tokens=41, ignore_eos=True, **fields)
        )
        assert (len(output.token_ids), output.num_target_steps) == (41, 9)
        assert output.drafted_by_position == output.accepted_by_position == [8] * 4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_block_verification_in_the_engine_keeps_the_distribution(target, drafter, plain):
    def table(engine, first_seed, **planted):
        fields = {"allowed_token_ids": [3, 4], "max_tokens": 5, "temperature": 1.5, **planted}
        params = [SamplingParams(seed=first_seed + index, **fields) for index in range(1200)]
        codes = [
            (np.array(output.token_ids) - 3) @ 2 ** np.arange(5)
            for output in engine.generate([[9]] * 1200, params)
        ]
        return np.bincount(codes, minlength=32)

    def p_value(first, second):
        return stats.chi2_contingency(np.stack([first, second])[:, first + second >= 10]).pvalue

    expected = table(plain, 0)
    assert p_value(table(engine_for(target, drafter, method="block", max_num_seqs=1), 5000), expected) > 1e-3
    assert p_value(table(plain, 5000, logit_bias={3: 0.75}), expected) < 1e-6


def test_output_stops_at_max_model_len_without_touching_a_neighbour(plain, speculating):
    prompts, params = [[7] * (LIMIT - 2), [8] * 5, [9] * (LIMIT - 1)], SamplingParams(seed=1, ignore_eos=True)
    outputs = speculating.generate(prompts, params)
    assert [(len(output.token_ids), output.finish_reason) for output in outputs] == [
        (2, "length"),
        (59, "length"),
        (1, "length"),
    ]
    assert_same_outputs(outputs, plain.generate(prompts, params))


@pytest.mark.slow
def test_a_drafter_with_a_short_context_and_a_smaller_vocabulary_stops_drafting(tmp_path, target, plain):
    tensors = {
        name: x[:280] if len(x) == tiny.VOCAB else x
        for name, x in load_file(target / "model.safetensors").items()
    }
    short = tiny.save(tmp_path, tiny.CONFIG | {"max_position_embeddings": 8, "vocab_size": 280}, tensors)
    prompts = [[5, 6], [299] * 12]
    outputs = engine_for(target, short, max_num_seqs=1).generate(prompts, GREEDY)
    assert_same_outputs(outputs, plain.generate(prompts, GREEDY))
    assert 0 < steps_saved(outputs[:1]) <= 6
    assert not any(outputs[1].drafted_by_position)


def test_prompt_embeddings_reach_the_target_and_a_nan_fails_only_its_request(target, speculating):
    embedding, prompt = (
        load_file(target / "model.safetensors")["model.embed_tokens.weight"],
        list(range(20, 31)),
    )
    inputs = [
        {"prompt_embeds": embedding[prompt]},
        {"prompt_embeds": np.full((40, tiny.WIDTH), np.nan)},
        None,
    ]
    outputs = speculating.generate([[0] * 11, [0] * 40, prompt], GREEDY, extra_inputs=inputs)
    assert (
        outputs[0].token_ids == outputs[2].token_ids != speculating.generate([[0] * 11], GREEDY)[0].token_ids
    )
    assert (outputs[1].finish_reason, outputs[1].token_ids) == ("error", [])
    assert "NaN" in outputs[1].error
    # The failed request has left NaNs in the cache, which the next in its slot must not see.
    assert_same_outputs(speculating.generate([prompt] * 3, GREEDY), [outputs[2]] * 3)


def test_stop_strings_cut_text_and_tokens_and_are_never_streamed(plain, speculating):
    letters = SamplingParams(seed=3, max_tokens=50, allowed_token_ids=plain.tokenizer.encode("abc"))
    whole = plain.generate("x", letters)[0]
    stop = whole.text[20:24]
    end = whole.text.index(stop)
    for engine in (plain, speculating):
        updates = list(engine.stream("x", dataclasses.replace(letters, stop=["never", stop])))
        output = updates[-1].output
        assert (output.text, output.token_ids, output.finish_reason) == (
            whole.text[:end],
            whole.token_ids[: end + 4],
            "stop",
        )
        assert "".join(update.text for update in updates) == output.text
        assert [token for update in updates for token in update.token_ids] == output.token_ids


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ([], GREEDY, "empty"),
        ([5] * LIMIT, GREEDY, "max_model_len"),
        ([5] * 60, SamplingParams(min_tokens=10), "min_tokens"),
        ([tiny.VOCAB], GREEDY, "prompt"),
        ([1.5], GREEDY, "prompt"),
        ("\ud800", GREEDY, "Unicode"),
        ([5], SamplingParams(logit_bias={tiny.VOCAB: 1}), "logit_bias"),
        ([5], SamplingParams(logprobs=33), "logprobs"),
        ([5], SamplingParams(prompt_logprobs=33), "prompt_logprobs"),
        (np.array(5), GREEDY, "prompt"),
        ([5], {"temperature": 0}, "SamplingParams"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_before_anything_runs(plain, prompt, params, named):
    with pytest.raises(ValueError, match=f"Request 1: .*{named}"):
        plain.stream([[5], prompt], [GREEDY, params])


@pytest.mark.parametrize(
    "option",
    [
        {"method": "fast"},
        {"implementation": "cuda"},
        {"dtype": "int8"},
        {"max_num_seqs": 0},
        {"num_speculative_tokens": "best"},
        {"enable_prefix_caching": "no"},
        {"seed": 1.5},
        {"capacities": {}},
        {"draft_config": {"a": 1}},
    ],
)
def test_a_bad_option_is_named(target, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Engine.from_pretrained(target, **option)


def test_prompts_may_be_arrays_and_other_things_are_refused(plain):
    expected = plain.generate([[5, 6]], GREEDY)
    for prompts in (
        jnp.array([5, 6]),
        np.array([[5, 6]]),
        [jnp.array([5, 6])],
        [*jnp.array([5, 6])],
        iter([[5, 6]]),
    ):
        assert plain.generate(prompts, GREEDY) == expected
    for prompts in ({"prompt": "a"}, [{"role": "user"}], None, 5, b"ab", {"a", "b"}, jnp.array([1.5])):
        with pytest.raises(ValueError, match="prompt"):
            plain.generate(prompts, GREEDY)
    with pytest.raises(ValueError, match="prompts must be"):
        plain.generate({"prompt": "Hi"}, GREEDY)
    with pytest.raises(ValueError, match="extra_inputs"):
        plain.add_request(0, [5], extra_inputs=np.zeros(3))
    with pytest.raises(ValueError, match="grammar"):
        plain.add_request(0, [5], grammar={"type": "object"})


def test_capacities_can_be_raised(target):
    engine = Engine.from_pretrained(target, capacities=Capacities(max_logprobs=40))
    engine.stream([[5]], SamplingParams(logprobs=40))
    with pytest.raises(ValueError, match="max_logprobs is 40"):
        engine.stream([[5]], SamplingParams(logprobs=41))


def test_a_closed_stream_frees_the_engine(plain):
    expected = plain.generate([[5]], GREEDY)
    updates = plain.stream([[6], [7], [8]], GREEDY)
    next(updates)
    with pytest.raises(RuntimeError, match="still streaming"):
        plain.generate([[5]], GREEDY)
    updates.close()
    assert_same_outputs(plain.generate([[5]], GREEDY), expected)


def test_json_follows_its_schema_with_and_without_speculation(plain, speculating):
    pytest.importorskip("llguidance")
    from tpu_spec.integrations.llguidance import JsonSchemaGrammar

    class Broken:
        def accept(self, token_ids):
            pass

        def fill_bitmasks(self, draft_token_ids, bitmasks):
            raise KeyError("lost")

    properties = {"a": {"enum": ["x", "yy"]}, "b": {"type": "integer", "minimum": 10, "maximum": 999}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    prompts, params = ["1", "2", "3", "4"], [SamplingParams(seed=seed, max_tokens=30) for seed in range(4)]
    first, second = (
        engine.generate(
            prompts,
            params,
            grammars=[JsonSchemaGrammar(engine, schema), None, Broken(), JsonSchemaGrammar(engine, schema)],
        )
        for engine in (plain, speculating)
    )
    assert_same_outputs(
        [second[0], second[1], second[3]], [first[0], *plain.generate(["2"], params[1]), first[3]]
    )
    for output in (second[0], second[3]):
        value = json.loads(output.text)
        assert (value["a"] in ("x", "yy"), 10 <= value["b"] <= 999, output.finish_reason) == (
            True,
            True,
            "stop",
        )
    assert (second[2].finish_reason, "lost" in second[2].error) == ("error", True)
    with pytest.raises(ValueError, match="schema"):
        JsonSchemaGrammar(plain, {"type": "nonsense"})


@pytest.mark.slow
def test_64_bit_types_and_strict_broadcasting_change_no_token(target, head, plain):
    prompts, params = mixed_requests(3, seed=3)
    expected = plain.generate(prompts, params)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        engine = engine_for.__wrapped__(target, head, max_num_seqs=1)
        assert_same_outputs(engine.generate(prompts, params), expected)
