"""Real Ray and pipeline stages give the tokens of one process. `scripts/test-vllm --hosts` runs these."""

import functools
import os

import pytest

from tests.integrations.real_vllm import clusters, engines, expected
from tests.integrations.real_vllm.test_heads import write_as_trained

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif("VLLM_ON_CPU_WITH_RAY" not in os.environ, reason="needs scripts/test-vllm --hosts"),
]
REQUESTS = expected.mixed_requests() + expected.for_reasoning_and_training()
TWO_HOSTS = {"nodes": [{"VLLM_ON_CPU_HOST": "0/2"}, {"VLLM_ON_CPU_HOST": "1/2"}], "tensor_parallel_size": 2}
EXECUTORS = {
    "default": {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "1"},
    "compiled_graph": {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0"},
}


@pytest.fixture(scope="module")
def check(model):
    alone = engines.run(model, REQUESTS).answers

    def check(**options):
        run = clusters.run(model, [*REQUESTS, expected.DEAD_END], **options)
        *answers, dead_end = run.answers
        expected.check_all(REQUESTS, answers)
        assert [each.token_ids for each in answers] == [each.token_ids for each in alone]
        assert "No token is left" in dead_end.stop_reason
        return run.counters

    return check


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_worker_gets_the_switch_from_the_engine(check, executor):
    check(nodes=[{}], variables=EXECUTORS[executor], async_scheduling=True)


def test_two_hosts_split_the_model_and_compile_nothing_after_warm_up(check):
    check(**TWO_HOSTS, variables={"VLLM_XLA_CHECK_RECOMPILATION": "1"}, warms_up=True)


def test_two_hosts_draft_with_a_head_from_train_draft(check, tmp_path):
    head = write_as_trained(tmp_path / "head", scale=0)
    speculation = {"method": "eagle3", "model": head, "num_speculative_tokens": 2}
    assert check(**TWO_HOSTS, speculative_config=speculation)["spec_decode_num_accepted_tokens"] > 0


def test_two_hosts_are_two_pipeline_stages(check):
    check(nodes=[{}, {}], pipeline_parallel_size=2)


def test_a_worker_whose_plug_in_is_off_does_not_start(model):
    with pytest.raises(RuntimeError, match="on in vLLM's engine, but off in this worker"):
        clusters.run(model, REQUESTS, nodes=[{"TPU_SPEC_VLLM": "0"}])


def count_joins(path, llm, step):
    def in_each_stage(worker):
        from tpu_spec.integrations.vllm import parameters
        from tpu_spec.integrations.vllm.hooks import around

        def noting(convert, *args, **kwargs):
            with path.open("a") as file:
                file.write("x")
            return convert(*args, **kwargs)

        around(parameters, "convert", noting)

    if step == 0:
        llm.llm_engine.model_executor.collective_rpc(in_each_stage)


@pytest.mark.parametrize("memory", ["roomy", "preempting"])
def test_a_request_joins_once_though_two_stages_on_one_host_take_turns(model, tmp_path, memory):
    run = engines.run(
        model,
        REQUESTS,
        pipeline_parallel_size=2,
        warms_up=memory == "roomy",
        before_step=functools.partial(count_joins, tmp_path / "joins"),
        **engines.PREEMPTING if memory == "preempting" else {},
    )
    expected.check_all(REQUESTS, run.answers)
    preemptions = run.counters["num_preemptions"]
    assert (preemptions > 0) == (memory == "preempting")
    assert len(REQUESTS) <= (tmp_path / "joins").stat().st_size <= len(REQUESTS) + preemptions
