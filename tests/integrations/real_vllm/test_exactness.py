"""A seeded request gets the same right answer in every mode of vLLM's own scheduler and runner."""

import importlib.metadata
import itertools

import pytest

from tests.integrations.real_vllm import engines, expected, tiny_models
from tests.integrations.real_vllm.expected import check_all
from tests.integrations.real_vllm.tiny_models import FREQUENT_IDS

REQUESTS = expected.mixed_requests() + expected.for_reasoning_and_training()
PROCESSED = {"logprobs_mode": "processed_logprobs"}
MASKS = PROCESSED | {"return_sampling_mask": True}
# Steps then work on 4, 16 or all 128 columns of the outputs.
LITTLE_ROOM = {"tpu_spec": engines.SMALL_LISTS | {"max_distinct_output_tokens": 4}}
IN_CI = {"none-async-preempting-1", "ngram-sync-preempting-1", "eagle3-async-preempting-2"}
DFLASH_MODES = ["dflash-async-preempting-1", "dflash-async-roomy-2"]
WARMED_UP = {"eagle3-async-preempting-2", "ngram-sync-roomy-1", *DFLASH_MODES}
MODES = [
    pytest.param(name, marks=() if name in IN_CI else pytest.mark.exhaustive)
    for mode in itertools.product(
        ("none", "ngram", "eagle3"), ("sync", "async"), ("roomy", "preempting"), "12"
    )
    if not (name := "-".join(mode)).startswith("ngram-async")  # vLLM refuses it
] + [pytest.param(name, marks=pytest.mark.exhaustive) for name in DFLASH_MODES]


@pytest.fixture(scope="module")
def plain_answers(model):
    return engines.run(model, REQUESTS, async_scheduling=False).answers


def test_the_answers_are_those_of_an_independent_forward_pass(plain_answers):
    check_all(REQUESTS, plain_answers)


@pytest.mark.parametrize(
    "name", sorted(set().union(*REQUESTS) - {"prompt", "max_tokens", "seed", "logprobs", "prompt_logprobs"})
)
def test_the_check_would_notice_a_parameter_that_is_ignored(plain_answers, name):
    others = [{key: value for key, value in request.items() if key != name} for request in REQUESTS]
    with pytest.raises(AssertionError):
        check_all(others, plain_answers)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_the_same_tokens(model, drafters, plain_answers, mode):
    drafter, scheduling, memory, devices = mode.split("-")
    run = engines.run(
        model,
        [*REQUESTS, expected.DEAD_END],
        speculative_config=drafters[drafter],
        async_scheduling=scheduling == "async",
        tensor_parallel_size=int(devices),
        warms_up=mode in WARMED_UP,
        **engines.PREEMPTING if memory == "preempting" else {},
    )
    (*answers, dead_end), counters = run.answers, run.counters
    check_all(REQUESTS, answers)
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain_answers]
    assert (dead_end.token_ids, dead_end.finish_reason) == (FREQUENT_IDS[:1], "error")
    assert "No token is left" in dead_end.stop_reason

    assert (counters["num_preemptions"] > 0) == (memory == "preempting")
    assert bool(run.late_compiles) == (mode not in WARMED_UP), run.late_compiles
    if drafter != "none":
        assert 0 < counters["spec_decode_num_accepted_tokens"] < counters["spec_decode_num_draft_tokens"]


@pytest.mark.parametrize(
    ("drafter", "ranks"),
    [
        ("none", 1),
        *(pytest.param(drafter, 2, marks=pytest.mark.exhaustive) for drafter in ("none", "ngram", "eagle3")),
    ],
)
def test_processed_logprobs_and_masks_on_data_parallel_ranks(model, drafters, drafter, ranks):
    if drafter != "none" and importlib.metadata.version("vllm-tpu") == "0.31.0":
        pytest.skip("vLLM 0.31 refuses sampling masks under speculation")
    requests = [
        *map(expected.with_every_parameter, range(6)),
        *expected.for_reasoning_and_training(**PROCESSED),
    ]
    run = engines.run(
        model, requests, speculative_config=drafters[drafter], data_parallel_size=ranks, **MASKS
    )
    check_all(requests, run.answers, **MASKS)


@pytest.mark.exhaustive
def test_the_on_device_loop_takes_turns_with_ordinary_steps(model):
    reads_history = ("repetition_penalty", "frequency_penalty", "presence_penalty", "bad_words")
    loopable = [
        {name: value for name, value in request.items() if name not in reads_history}
        for request in map(expected.with_every_parameter, range(8))
    ]
    greedy = {"prompt": FREQUENT_IDS, "temperature": 0, "max_tokens": 12, "logprobs": 3}
    listing = loopable[0] | {"logprob_token_ids": FREQUENT_IDS, "logprobs": len(FREQUENT_IDS)}
    stepping = [*REQUESTS[:2], expected.with_budget(5), expected.with_trace(1, logprobs=None)]
    requests = [*loopable[:3], *stepping, *loopable[3:], greedy, listing]
    loop = {"enable_continue_decode": True, "max_decode_steps": 4, "tpu_spec": engines.SMALL_LISTS}
    run = engines.run(
        model, requests, async_scheduling=False, additional_config=loop, max_num_seqs=3, **PROCESSED
    )
    check_all(requests, run.answers, **PROCESSED)
    assert "jit(append_loop)" in run.late_compiles  # so the loop ran


@pytest.mark.exhaustive
def test_a_multimodal_checkpoint_served_as_text_gives_prompt_logprobs(tmp_path):
    """It runs on the torch path, which on a CPU loads only bfloat16."""
    model = tiny_models.write_multimodal_target(tmp_path / "model", tiny_models.CONSTANT)
    requests = [{"prompt": [*range(300, 340)], "prompt_logprobs": 2, "seed": 1, "max_tokens": 4}]
    run = engines.run(model, requests, dtype="bfloat16", limit_mm_per_prompt={"image": 0})
    check_all(requests, run.answers, weights=tiny_models.CONSTANT)


def reset_the_cache_now_and_then(llm, step):
    if step % 7 == 6 and step < 60:
        assert llm.reset_prefix_cache(reset_running_requests=True)


@pytest.mark.parametrize("drafter", ["none", pytest.param("eagle3", marks=pytest.mark.exhaustive)])
def test_histories_outlive_dropped_tokens_and_outgrow_their_room_with_no_compile(model, drafters, drafter):
    varied = {"prompt": FREQUENT_IDS, "temperature": 2, "presence_penalty": 2, "ignore_eos": True}
    requests = [*REQUESTS[:3], varied | {"seed": 1, "max_tokens": 116, "logprobs": 0}, *REQUESTS[3:8]]
    run = engines.run(
        model,
        requests,
        speculative_config=drafters[drafter],
        before_step=reset_the_cache_now_and_then,
        additional_config=LITTLE_ROOM,
        warms_up=True,
    )
    check_all(requests, run.answers)
    assert len(set(run.answers[3].token_ids)) > 64
    assert run.counters["num_preemptions"] > 0
    assert not run.late_compiles


@pytest.mark.exhaustive
def test_unseeded_requests_differ_from_each_other_and_follow_the_engines_seed(model):
    requests = [{"prompt": FREQUENT_IDS, "max_tokens": 16, "ignore_eos": True}] * 4
    first, again, other = (
        [tuple(answer.token_ids) for answer in engines.run(model, requests, seed=seed).answers]
        for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first, *other}) == 8


@pytest.mark.parametrize("method", [pytest.param("eagle3", marks=pytest.mark.exhaustive), "dflash"])
@pytest.mark.parametrize("without", [None, pytest.param("drafters", marks=pytest.mark.exhaustive)])
def test_a_drafter_that_equals_its_target_has_every_draft_accepted(tmp_path, drafters, method, without):
    target = tiny_models.write_target(tmp_path / "target", tiny_models.CONSTANT)
    config = drafters[method]
    if method == "eagle3":
        config = config | {"model": tiny_models.write_eagle3(tmp_path / "head", tiny_models.CONSTANT)}
    plain = {"prompt": FREQUENT_IDS[:3], "temperature": 1, "max_tokens": 40, "ignore_eos": True}
    history = {"frequency_penalty": 0.5, "bad_words": ["AB", "CD", "EF"], "top_p": 0.9}
    requests = [plain | seed | more for seed in ({}, {"seed": 1}) for more in ({}, history)]
    # Each budget runs out at another place of a step, and the end tag is longer than the drafts.
    thinking = plain | {"prompt": expected.START_TAG, "seed": 2}
    requests += [thinking | {"thinking_token_budget": budget} for budget in (4, 5, 6)]
    run = engines.run(target, requests, speculative_config=config, dtype="bfloat16", without=without)
    check_all(requests, run.answers, weights=tiny_models.CONSTANT)
    accepted, drafted = (run.counters[f"spec_decode_num_{name}_tokens"] for name in ("accepted", "draft"))
    assert drafted >= 100
    assert all(expected.forced_token(requests[-n], run.answers[-n].token_ids[: 7 - n]) for n in (1, 2, 3))
    assert accepted < drafted / 4 if without else accepted == drafted
