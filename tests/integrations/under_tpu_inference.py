"""The plug-in inside tpu-inference's real runner. test_vllm.py runs this file in a process of its own."""

# ruff: noqa: E402

import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import xla_bridge

from tests.integrations import fake_vllm
from tests.integrations.fake_vllm import SamplingParams as Params
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, processed_logits, sample
from tpu_spec.integrations.vllm import register
from tpu_spec.runtime.compile_counter import record_compiles

fake_vllm.install()
from tpu_inference.platforms.tpu_platform import TpuPlatform
from tpu_inference.runner import compilation_manager  # it binds the stock names first

# The stock check needs a whole vLLM configuration.
TpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
with mock.patch.dict(os.environ, TPU_SPEC_VLLM="1"):
    register()
    register()
CLAIMED_A_DEVICE = xla_bridge.backends_are_initialized()

from tpu_inference.runner import tpu_runner

from tests.integrations.vllm_runner import (
    DRAFT_ROWS,
    DRAFTS,
    LOOP_STEPS,
    MESH,
    ROWS,
    TABLE,
    VOCAB,
    Runner,
    put,
)

# What the runner compiles around the sampler, and these tests do not warm up.
RUNNERS_OWN_PROGRAMS = {
    f"jit({name})"
    for name in """_threefry_split unstack convert_element_type _select_from_array_fn _extract_draft_token_ids
    compute_and_gather_logprobs extract_last_sampled_tokens""".split()  # noqa: SIM905
}
PROMPT, LENGTH = (1, 2, 3), 12
REQUESTS = {
    "seed": Params(seed=1),
    "min_p": Params(seed=2**40, temperature=2, min_p=0.3, top_k=20, top_p=0.9),
    "penalties": Params(
        seed=3, temperature=0.3, repetition_penalty=3, frequency_penalty=1, presence_penalty=1
    ),
    "bias": Params(seed=4, logit_bias={7: 4.0, 9: 3.0}, bad_words_token_ids=[[7, 7], [9, 7, 9]]),
    "greedy": Params(temperature=0, presence_penalty=2, logit_bias={11: 1.0}),
    "allowed": Params(seed=5, allowed_token_ids=[4, 5, 6]),
    "min_tokens": Params(seed=6, logit_bias={8: 20.0}, min_tokens=6, all_stop_token_ids={8}),
}


def as_ours(params):
    fields = {field.name for field in dataclasses.fields(SamplingParams)} & vars(params).keys()
    return SamplingParams(
        stop_token_ids=params.all_stop_token_ids, **{name: getattr(params, name) for name in fields}
    )


@pytest.fixture(scope="module")
def expected():
    """Each request's text from `tpu_spec.sample` on one device, and its tokens' processed logprobs."""
    params = [as_ours(request) for request in REQUESTS.values()]
    meta = TPUSupportedSamplingMetadata.from_params(
        params, ROWS, VOCAB, prompt_token_ids=[PROMPT] * len(params)
    )
    tokens, logprobs = [np.full(ROWS, PROMPT[-1])], []
    for step in range(LENGTH + 3 * (DRAFTS + 1)):
        logits = TABLE[tokens[-1]]
        tokens.append(np.asarray(sample(logits, meta, np.full(ROWS, len(PROMPT) + step)).token_ids))
        logprobs.append(
            np.asarray(jax.nn.log_softmax(processed_logits(logits, meta)))[range(ROWS), tokens[-1]]
        )
        meta = meta.advance(tokens[-1])
    rows = zip(REQUESTS, np.array(tokens[1:]).T.tolist(), np.array(logprobs).T, strict=False)
    return {name: SimpleNamespace(text=text, logprobs=values) for name, text, values in rows}


def test_every_module_gets_the_new_parts_and_the_front_end_claims_no_device():
    parts = (tpu_runner.sample, compilation_manager.sample, compilation_manager.TPUSupportedSamplingMetadata)
    assert all(part.__module__.startswith("tpu_spec") for part in (*parts, tpu_runner.RejectionSampler))
    assert not CLAIMED_A_DEVICE


def test_every_parameter_is_honoured_while_rows_move_and_nothing_compiles_after_warm_up(expected):
    runner = Runner()
    runner.warm_up()
    with record_compiles() as compiles:
        outputs = {}
        for step in range(LENGTH):
            if step < len(REQUESTS):
                name = list(REQUESTS)[step]
                outputs[name] = runner.add(name, REQUESTS[name], PROMPT)
            runner.input_batch.swap_states(0, step % runner.input_batch.num_reqs)
            runner.step()
    assert set(compiles) <= RUNNERS_OWN_PROGRAMS
    for step, (name, output) in enumerate(outputs.items()):
        assert output == expected[name].text[: LENGTH - step], name


def test_speculation_gives_the_same_text_and_logprobs_with_the_bonus_token_included(expected):
    runner, rng = Runner(speculates=True, logprobs_mode="processed_logprobs"), np.random.default_rng(0)
    runner.warm_up()
    outputs = {
        name: runner.add(name, dataclasses.replace(p, logprobs=1), PROMPT) for name, p in REQUESTS.items()
    }
    logprobs, lengths = {name: [] for name in outputs}, set()
    with record_compiles() as compiles:
        for _ in range(6):
            drafts = {
                name: expected[name].text[len(text) :][: rng.choice([0, 1, 2, 2, 2])]
                for name, text in outputs.items()
            }
            for name in rng.choice(list(drafts), 2):
                drafts[name] = [*drafts[name][:-1], int(rng.integers(VOCAB))]
            result = runner.step(drafts)
            values = iter(tpu_runner.LogprobsLists.call_args.kwargs["logprobs"][:, 0])
            for name, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True):
                lengths.add((len(drafts[name]), len(tokens)))
                logprobs[name] += [next(values) for _ in tokens]
    assert set(compiles) <= RUNNERS_OWN_PROGRAMS
    assert lengths >= {(0, 1), (1, 2), (2, 2), (2, 3)}  # bonus tokens and rejections
    for name, output in outputs.items():
        assert output == expected[name].text[: len(output)], name
        if name != "greedy":
            np.testing.assert_allclose(logprobs[name], expected[name].logprobs[: len(output)], atol=1e-4)


def test_the_on_device_loop_gives_a_seed_the_same_text(expected):
    runner = Runner(engine_seed=7)
    outputs = {name: runner.add(name, REQUESTS[name], PROMPT) for name in ("seed", "min_p", "min_tokens")}
    for _ in range(LENGTH // LOOP_STEPS):
        runner.loop()
    assert outputs == {name: expected[name].text[:LENGTH] for name in outputs}


@pytest.mark.parametrize("way", ["steps", "speculation", "loop", "one metadata object"])
def test_noise_never_repeats_between_steps_or_requests(way):
    """With flat logits a token is its noise's argmax, so repeated noise is a repeated token."""
    runner = Runner(speculates=way == "speculation", table=np.zeros_like(TABLE))
    outputs = [runner.add(str(row), Params(seed=row if row < 4 else None)) for row in range(ROWS)]
    metadata = runner.metadata()
    for step in range(40 // LOOP_STEPS if way == "loop" else 40):
        if way == "loop":
            runner.loop()
        elif way == "one metadata object":
            logits = put(np.zeros((ROWS, VOCAB), np.float32), "data", "model")
            tokens, _ = tpu_runner.sample(jax.random.key(step), MESH, logits, metadata)
            for output, token in zip(outputs, tokens.tolist(), strict=True):
                output.append(token)
        else:
            runner.step({str(row): [step] for row in range(ROWS)} if way == "speculation" else None)
    texts = np.array([output[:40] for output in outputs])
    # One pair in 64 is equal by chance.
    assert max((texts[:, lag:] == texts[:, :-lag]).mean() for lag in range(1, 9)) < 0.06
    assert max((texts == np.roll(texts, shift, axis=0)).mean() for shift in range(1, ROWS)) < 0.06


@pytest.mark.parametrize("speculates", [False, True])
def test_a_request_with_no_token_left_ends_and_the_others_go_on(expected, speculates):
    runner = Runner(speculates=speculates)
    stuck = runner.add("stuck", Params(allowed_token_ids=[4], bad_words_token_ids=[[4]], eos_token_id=60))
    other = runner.add("other", REQUESTS["seed"], PROMPT)
    runner.step({"stuck": [4, 4]} if speculates else None)
    assert (stuck, other) == ([60], expected["seed"].text[:1])


def test_a_bonus_token_that_did_not_come_from_sample_stands():
    runner = Runner(speculates=True)
    runner.add("a", Params(temperature=0))
    logits, slots = np.tile(TABLE[1], (DRAFT_ROWS, 1)), np.arange(ROWS, dtype=np.int32)
    drafts, counts = np.full(DRAFT_ROWS, TABLE[1].argmax(), np.int32), 2 * (slots == 0).astype(np.int32)
    output = runner.rejection_sampler(drafts, counts, None, logits, slots + 50, runner.metadata())
    parsed = runner.rejection_sampler.parse_output(output, VOCAB, counts, 1, DRAFT_ROWS, 2, {0: [0], 1: []})
    assert parsed == [[drafts[0], drafts[0], 50]]


def test_what_the_front_end_cannot_foresee_makes_room_for_itself():
    runner = Runner()
    runner.input_batch.vocab_size = 10_000
    runner.add("words", Params(bad_words_token_ids=[[1] * 40] * 30 + [[10_001]]))
    runner.add("long", Params(presence_penalty=1)).extend(range(4096))
    room = runner.metadata().rows.meta.capacities
    assert (room.max_bad_words_tokens, room.max_bad_word_length, room.max_distinct_output_tokens) == (
        2048,
        255,
        8192,
    )


def validate(params, *, is_async=False, speculates=False, loops=False):
    TpuPlatform.check_and_update_config(
        SimpleNamespace(
            model_config=SimpleNamespace(get_vocab_size=lambda: 1000),
            scheduler_config=SimpleNamespace(async_scheduling=is_async),
            speculative_config=object() if speculates else None,
            additional_config={"enable_continue_decode": loops},
        )
    )
    TpuPlatform.validate_request(None, params)


@pytest.mark.parametrize(
    ("fields", "server", "named"),
    [
        (
            {"presence_penalty": 1},
            {"is_async": True},
            "presence_penalty .* async scheduling.*--no-async-scheduling",
        ),
        ({"repetition_penalty": 2, "bad_words": ["a"]}, {"is_async": True}, "repetition_penalty, bad_words"),
        ({"frequency_penalty": 1}, {"loops": True}, "frequency_penalty .* enable_continue_decode"),
        ({"seed": 0}, {"is_async": True, "speculates": True}, "seed .* speculative decoding"),
        ({"min_tokens": 1}, {"is_async": True, "loops": True}, "min_tokens .* enable_continue_decode"),
        ({"logit_bias": dict.fromkeys(range(513), 1.0)}, {}, "logit_bias .*max_logit_bias"),
        ({"allowed_token_ids": [1000]}, {}, "allowed_token_ids .*1000"),
        ({"seed": 2**70}, {}, "seed"),
        ({"bad_words": ["a" * 251]}, {}, "bad_words"),
    ],
)
def test_a_request_that_cannot_be_exact_is_refused_by_name(fields, server, named):
    with pytest.raises(ValueError, match=named):
        validate(Params(**fields), **server)
    if server:
        validate(Params(**fields), speculates=True)
        validate(Params(min_p=0.1, logit_bias={1: 1.0}, allowed_token_ids=[1]), **server)
