"""`num_speculative_tokens="auto"`. No test here depends on the clock."""

import itertools

import numpy as np
import pytest

from tests.engine.test_engine import assert_same_outputs, engine_for, mixed_requests
from tests.engine.twins import twin_of
from tpu_spec import SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime import scheduler
from tpu_spec.runtime.auto_k import AutoK, Choice
from tpu_spec.runtime.config import EngineConfig

WIDTHS = (0, 1, 2, 4, 7)
STEP_SECONDS = {
    "bound by memory": [1, 1.1, 1.175, 1.325, 1.55],
    "bound by arithmetic": [1, 1.9, 2.8, 4.6, 7.3],
    "a CPU at batch 1": [1, 2.3, 2.65, 3.3, 4.2],
}


def simulate(auto_k, seconds, rate, batch, num_calls, seconds_to_change=0):
    """Returns tokens a second, for drafts that are each right at this rate. Reports come one call late."""
    rng, tokens, spent, unread = np.random.default_rng(0), 0, 0, []
    for _ in range(num_calls):
        choice = auto_k.choose(batch, 8)
        limits = np.where(np.arange(choice.num_steps), choice.k, choice.first_k)[:, None]
        num_sampled = np.minimum(rng.geometric(1 - rate, (choice.num_steps, batch)), limits + 1)
        tokens += num_sampled.sum() / batch
        spent += choice.num_steps * seconds[WIDTHS.index(choice.k)]
        if unread:
            spent += seconds_to_change * (choice.k != unread[0][0].k)
            auto_k.observe(*unread.pop())
        unread.append((choice, num_sampled))
    return tokens / spent


def best_fixed_speed(seconds, rate):
    return max(sum(rate**i for i in range(k + 1)) / time for k, time in zip(WIDTHS, seconds, strict=True))


@pytest.mark.parametrize("device", STEP_SECONDS)
def test_it_stays_within_a_twentieth_of_the_best_fixed_k(device):
    seconds = STEP_SECONDS[device]
    for rate, batch in itertools.product([0, 0.3, 0.6, 0.8, 0.95], [1, 8]):
        speed = simulate(AutoK(WIDTHS, {batch: seconds}), seconds, rate, batch, 600)
        assert speed > 0.95 * best_fixed_speed(seconds, rate), (rate, batch)


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("rate", [0.3, 0.45, 0.6, 0.8])
def test_it_keeps_up_where_a_change_of_k_takes_longer_than_a_step(rate, batch):
    seconds = [0.84e-3, 0.93e-3, 1.01e-3, 1.16e-3, 1.36e-3]  # a small model on a GPU
    speed = simulate(AutoK(WIDTHS, {batch: seconds}), seconds, rate, batch, 2000, seconds_to_change=3e-3)
    assert speed > 0.96 * best_fixed_speed(seconds, rate)


@pytest.mark.parametrize("device", ["bound by memory", "a CPU at batch 1"])
def test_it_finds_its_way_back_from_0(device):
    seconds = STEP_SECONDS[device]
    auto_k = AutoK(WIDTHS, {1: seconds})
    simulate(auto_k, seconds, 0, 1, 200)
    assert np.argmax(auto_k.speeds(1)) == 0
    simulate(auto_k, seconds, 0.98, 1, 30)
    assert auto_k.choose(1, 8).k == 7


@pytest.mark.parametrize(
    ("method", "most_drafts", "widths"),
    [("coupled", None, WIDTHS), ("coupled", 2, (0, 1, 2)), ("rejection", None, (4,)), ("block", 3, (3,))],
)
def test_k_varies_only_where_the_text_does_not_depend_on_it(method, most_drafts, widths):
    assert EngineConfig(num_speculative_tokens="auto", method=method).draft_widths(most_drafts) == widths


@pytest.fixture(scope="module")
def engine(target):
    """The model drafts for itself, so a draft is rejected only if the drafter's cache is wrong."""
    engine = engine_for(target, target, num_speculative_tokens="auto", min_batch_bucket=2)
    engine.precompile()
    yield engine
    engine_for.cache_clear()


@pytest.mark.slow
def test_every_change_of_k_keeps_the_text_and_the_drafters_cache(engine, target, monkeypatch):
    prompts, params = mixed_requests(12, seed=0)
    expected, rng = engine_for(target, min_batch_bucket=2).generate(prompts, params), np.random.default_rng(0)
    with record_compiles() as compiles:
        assert_same_outputs(engine.generate(prompts, params), expected)
        monkeypatch.setattr(AutoK, "choose", lambda *_: Choice(int(rng.choice(WIDTHS)), 2, 0))
        before = engine.stats().num_steps_by_k
        assert_same_outputs(engine.generate(prompts, params), expected)
        greedy = engine.generate([[5], [6]], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
    assert compiles == []
    assert all(count > before[k] for k, count in engine.stats().num_steps_by_k.items())
    assert all(x.accepted_by_position == x.drafted_by_position and x.accepted_by_position[2] for x in greedy)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "k"), [([1, 1.1, 1.15, 1.225, 1.3], 7), ([1, 5, 7, 12, 20], 0)])
def test_the_measured_times_decide(engine, monkeypatch, seconds, k):
    monkeypatch.setattr(scheduler, "measure_step_seconds", lambda _: {2: seconds})
    engine = twin_of(engine)
    engine.generate([[5]] * 8, SamplingParams(seed=1, max_tokens=60, ignore_eos=True))
    counts = engine.stats().num_steps_by_k
    assert counts[k] > 0.7 * sum(counts.values())
