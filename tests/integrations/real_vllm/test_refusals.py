"""What cannot be served rightly is refused by name: a mode at start-up, and a request when it arrives."""

import pytest

from tests.integrations.real_vllm import engines
from tests.integrations.real_vllm.tiny_models import FREQUENT_IDS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"additional_config": {"enable_continue_decode": True}}, "continue_decode with async.*--no-async"),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"additional_config": {"tpu_spec": {"max_bias": 1}}}, "may set.*max_logit_bias"),
    ],
)
def test_a_mode_is_refused_at_start_up(model, settings, message):
    with pytest.raises(ValueError, match=message):
        engines.run(model, [], **settings)


@pytest.mark.exhaustive
def test_a_grammar_is_refused_under_data_parallelism(model):
    with pytest.raises(ValueError, match="structured outputs with data parallelism"):
        engines.run(model, [{"prompt": FREQUENT_IDS, "regex": "a+"}], data_parallel_size=2)
