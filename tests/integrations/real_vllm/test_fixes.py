"""Each mend is needed: without it, the same requests show tpu-inference's fault.

When one of these fails on a new release, the fault is gone, and its mend can go too.
"""

import pytest

from tests.integrations.real_vllm import engines, expected
from tests.integrations.real_vllm.expected import check_all

SEEDED = [expected.with_every_parameter(seed) for seed in range(8)]
GRAMMARS = [expected.with_grammar(seed) for seed in range(3)]
PROMPT_LOGPROBS = [
    {"prompt": request["prompt"], "prompt_logprobs": 1, "temperature": 0, "max_tokens": 40}
    for request in SEEDED
]


def test_without_its_mend_preemption_changes_the_text(model):
    run = engines.run(model, SEEDED, without="fixes.preemption", **engines.PREEMPTING)
    with pytest.raises(AssertionError, match=r"token \d+ is|logprob"):
        check_all(SEEDED, run.answers)


def test_without_its_mend_concurrent_grammars_get_each_others_masks(model):
    run = engines.run(model, GRAMMARS, without="fixes.grammars")
    assert "error" in [answer.finish_reason for answer in run.answers]  # the grammar rejected a token


@pytest.mark.exhaustive
def test_without_its_mend_a_lone_grammar_fails_under_speculation(model, drafters):
    request = GRAMMARS[2] | {"regex": "[A-C]{30}"}
    run = engines.run(model, [request], speculative_config=drafters["ngram"], without="fixes.grammars")
    assert run.answers[0].finish_reason == "error"


@pytest.mark.exhaustive
def test_without_its_mend_eagle3_compiles_in_a_step_of_a_float32_model(model, drafters):
    checked = {"warms_up": True, "variables": {"VLLM_XLA_CHECK_RECOMPILATION": "1"}}
    with pytest.raises(RuntimeError, match="compilation occurred"):
        engines.run(
            model, SEEDED[:1], speculative_config=drafters["eagle3"], without="fixes.eagle_warm_up", **checked
        )


@pytest.mark.exhaustive
def test_without_its_mend_the_ngram_drafter_has_no_room_for_a_second_rank(model, drafters):
    with pytest.raises(IndexError):
        engines.run(
            model, SEEDED, speculative_config=drafters["ngram"], data_parallel_size=2, without="fixes.ngram"
        )


def test_without_its_mend_allowed_token_ids_stop_the_engine(model):
    with pytest.raises(TypeError, match="dtype"):
        engines.run(model, SEEDED[:1], without="fixes.input_batch")


@pytest.mark.exhaustive
def test_prompt_logprobs_outlive_preemption_only_with_their_mend(model):
    check_all(PROMPT_LOGPROBS, engines.run(model, PROMPT_LOGPROBS, **engines.PREEMPTING).answers)
    without = engines.PREEMPTING | {"without": "fixes.input_batch"}
    with pytest.raises((AssertionError, OverflowError)):
        check_all(PROMPT_LOGPROBS, engines.run(model, PROMPT_LOGPROBS, **without).answers)
