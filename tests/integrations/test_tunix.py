import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tunix", reason="needs Tunix: see docs/rollouts.md")

from flax import nnx
from tunix import RolloutConfig
from tunix.rl.rollout.base_rollout import CacheConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from tests.engine import tiny
from tests.integrations.own_process import run_tests
from tests.integrations.tunix_models import (
    CONFIG,
    EOS,
    PROMPTS,
    Numbers,
    assert_has_the_trainers_logprobs,
    make_model,
    make_rollout,
    random_like,
)
from tpu_spec import SamplingParams, recompile_guard
from tpu_spec.integrations.tunix import paged_llama, settings

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def changed(**fields):
    return dataclasses.replace(CONFIG, **fields)


@pytest.fixture(scope="module")
def llama():
    return make_model("llama")


@pytest.fixture(scope="module")
def rollout(llama):
    rollout = make_rollout(llama)
    rollout.generate(PROMPTS, CONFIG)
    return rollout


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """It shares its target's embedding and LM head."""
    config, tensors = tiny.eagle3_head()
    tensors = tiny.without(tensors, "embed_tokens.weight", "lm_head.weight")
    return tiny.save(tmp_path_factory.mktemp("head"), config, tensors)


@pytest.mark.parametrize(
    ("family", "lora", "draft", "is_paged"),
    [
        ("qwen2", None, None, True),
        ("qwen3", {}, "head", True),
        ("gemma2", None, None, False),
        ("gemma3", {}, "head", False),
        pytest.param("llama", {}, "suffix", True, marks=exhaustive),
        pytest.param(
            "llama",
            {"weight_qtype": "int8", "module_path": ".*attn.*|lm_head"},
            None,
            False,
            marks=exhaustive,
        ),
        pytest.param("qwen3 with experts", None, "ngram", False, marks=exhaustive),
        pytest.param("gemma3", None, "ngram", False, marks=exhaustive),
        pytest.param("gemma4", None, "ngram", False, marks=exhaustive),
    ],
)
def test_each_family_samples_from_the_trainers_model_as_it_changes(
    family, lora, draft, is_paged, head, caplog
):
    model = make_model(family, lora)
    assert paged_llama.can_run(model) == is_paged
    rollout = make_rollout(model, draft=head if draft == "head" else draft, num_speculative_tokens=2)
    assert_has_the_trainers_logprobs(rollout.generate(PROMPTS, CONFIG), model)
    assert ("token by token" in caplog.text) == (family == "gemma4")
    if draft == "head":
        assert rollout.stats().drafted_by_position[1] > 0
    nnx.update(model, random_like(nnx.state(model, nnx.Param if lora is None else nnx.LoRAParam), 1))
    with recompile_guard():
        output = rollout.generate(PROMPTS, CONFIG)
    assert_has_the_trainers_logprobs(output, model)


def test_a_greedy_round_is_that_of_tunixs_own_sampler(llama, rollout):
    theirs = VanillaRollout(llama, Numbers(), CacheConfig(40, 2, 2, 8))
    prompts, config = [PROMPTS[0], "1 40 41"], changed(top_p=None, rollout_vllm_sampling_kwargs={})
    config.eos_tokens = [EOS, int(rollout.generate(prompts, config).tokens[0][4])]
    ours, expected = rollout.generate(prompts, config), theirs.generate(prompts, config)
    assert ours.text == expected.text
    assert len(ours.tokens[0]) <= 4 < len(ours.tokens[1])
    for name in ("tokens", "logprobs", "left_padded_prompt_tokens"):
        np.testing.assert_allclose(*(np.concatenate(getattr(x, name)) for x in (ours, expected)), atol=2e-4)
    scored = ours.left_padded_prompt_tokens[1:], ours.tokens[1][None]
    np.testing.assert_array_equal(rollout.get_per_token_logps(*scored), theirs.get_per_token_logps(*scored))
    at_temperature = make_rollout(llama, rescore_at_temperature=True)
    drawn = rollout.generate(PROMPTS[1:], changed(rollout_vllm_sampling_kwargs={}))
    rescored = at_temperature.get_per_token_logps(drawn.left_padded_prompt_tokens, drawn.tokens[0][None])
    np.testing.assert_allclose(rescored[0], drawn.logprobs[0], atol=2e-4)


def test_a_group_shares_its_prefill_and_no_two_samples_their_noise(llama, rollout):
    before = rollout.stats()
    first, second = (rollout.generate(PROMPTS[:1] * 8, CONFIG) for _ in range(2))
    assert len({*first.text, *second.text}) == 16
    assert rollout.stats().num_prefill_tokens - before.num_prefill_tokens == 2 * (20 + 7 * 4)
    assert_has_the_trainers_logprobs(second, llama)


def test_nothing_stays_on_the_device_between_rounds(rollout):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays() if jnp.issubdtype(array.dtype, jnp.floating))

    model = make_model("llama", vocab_size=3000)
    before = live_bytes()
    other = make_rollout(model, config=changed(data_type=jnp.bfloat16))
    output = other.generate(PROMPTS, changed(data_type=jnp.bfloat16))
    assert live_bytes() - before < 20_000
    assert_has_the_trainers_logprobs(output, model, atol=0.15)
    with pytest.raises(AssertionError, match="Not equal"):  # as it would be in float32
        assert_has_the_trainers_logprobs(output, model)


def test_update_params_takes_a_part_and_leaves_the_actor_alone(llama, rollout):
    other = nnx.clone(llama)
    part = (nnx.PathContains("mlp"),)
    nnx.update(other, random_like(nnx.state(other, part), 2))
    try:
        rollout.update_params(nnx.state(other, part), part)
        assert_has_the_trainers_logprobs(rollout.generate(PROMPTS, CONFIG), other)
    finally:
        rollout.update_params(nnx.state(llama))
    assert_has_the_trainers_logprobs(rollout.generate(PROMPTS, CONFIG), llama)
    assert not np.array_equal(*(x.layers[0].mlp.up_proj.kernel[...] for x in (llama, other)))


def test_threads_get_their_own_samples_and_a_bad_prompt_fails_alone(rollout):
    prompts, config = [f"{10 + i} 7" for i in range(12)], changed(temperature=0)
    expected = rollout.generate(prompts, config).text
    with ThreadPoolExecutor(13) as threads:
        bad, *good = (threads.submit(rollout.generate, x, config) for x in [["5", "9999"], *prompts])
    assert [call.result().text[0] for call in good] == expected
    with pytest.raises(ValueError, match=r"Prompt 1: .* 9999"):
        bad.result()


def test_a_nan_is_an_error_and_no_short_sample(llama, rollout):
    try:
        rollout.update_params(jax.tree.map(lambda x: x * np.nan, nnx.state(llama)))
        with pytest.raises(RuntimeError, match="NaN"):
            rollout.generate(PROMPTS, CONFIG)
    finally:
        rollout.update_params(nnx.state(llama))
    assert_has_the_trainers_logprobs(rollout.generate(PROMPTS, CONFIG), llama)


@exhaustive
def test_a_round_that_needs_more_room_gets_it(llama):
    rollout = make_rollout(llama)
    rollout.generate(PROMPTS, CONFIG)
    output = rollout.generate(["7 8 9 " * 11], CONFIG)
    assert output.left_padded_prompt_tokens.shape == (1, 64)
    assert_has_the_trainers_logprobs(output, llama)


def test_every_field_of_the_config_is_accounted_for():
    groups = [*settings.HONOURED, *settings.REFUSED, *settings.OF_OTHER_ENGINES]
    assert sorted(groups) == sorted(field.name for field in dataclasses.fields(RolloutConfig))
    later = dataclasses.make_dataclass("Later", [("typical_p", float, 1.0)], bases=(RolloutConfig,))
    settings.sampling_params(later(), EOS, {})
    with pytest.raises(ValueError, match=r"typical_p=0\.5"):
        settings.sampling_params(later(typical_p=0.5), EOS, {})


@pytest.mark.parametrize("seed", [7, jnp.array(7), jax.random.key(7), jax.random.PRNGKey(7)])
def test_the_fields_become_sampling_parameters(seed):
    config = RolloutConfig(
        max_tokens_to_generate=5,
        temperature=0.5,
        top_p=0.9,
        top_k=4,
        seed=seed,
        eos_tokens=[8, 9],
        rollout_vllm_sampling_kwargs={"min_p": 0.1},
    )
    expected = {"max_tokens": 5, "temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "min_tokens": 2}
    params = settings.sampling_params(config, EOS, {"min_tokens": 2})
    assert params == SamplingParams(**expected, seed=7, stop_token_ids=[8, 9])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 0.5}, "seed"),
        ({"max_tokens_to_generate": 0}, "max_tokens_to_generate"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"rollout_vllm_kwargs": {"seed": 1}}, "rollout_vllm_kwargs"),
        ({"rollout_vllm_logprobs_mode": "raw_logits"}, "rollout_vllm_logprobs_mode"),
        *(({"rollout_vllm_sampling_kwargs": {x: 2}}, f"\\b{x}\\b") for x in ("n", "best_of", "temperature")),
        ({"rollout_vllm_sampling_kwargs": {"skip_special_tokens": False}}, "skip_special_tokens"),
        ({"rollout_vllm_sampling_kwargs": {"truncate_prompt_tokens": 4}}, "truncate_prompt_tokens"),
        ({"rollout_vllm_sampling_kwargs": {"bad_words": ["7"]}}, "bad_words"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named, llama, rollout):
    with pytest.raises(ValueError, match=named):
        make_rollout(llama, config=changed(**fields))
    with pytest.raises(ValueError, match=named):
        rollout.generate(PROMPTS, changed(**fields))


def test_on_a_mesh(request):
    run_tests("on_tunix_mesh.py", request, num_devices=4)
