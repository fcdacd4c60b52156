"""The TPU kernel finishes every request on a model's own logits, and gives the reference's results."""

import pytest

from tests.sampler.real_rows import REQUESTS, assert_all_stay_in_the_kernel

pytestmark = pytest.mark.slow


def test_coupled_verify_with_processed_logprobs(real_logits):
    assert_all_stay_in_the_kernel(real_logits[:24], num_drafts=4, mode="processed")


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("num_drafts", [0, 4])
def test_every_request_on_all_the_rows(real_logits, num_drafts, mode):
    rounds = range(2 if num_drafts else len(REQUESTS))  # five rows a request take the interpreter long
    assert_all_stay_in_the_kernel(real_logits, num_drafts, mode, rounds)
