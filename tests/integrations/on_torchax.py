"""torchax's tensors, on the CPU. It renames torch's one spare device, so test_torch.py gives it a process."""

import jax
import numpy as np
import pytest
import torch
import torchax
from torchax.interop import jax_jit

from tests.integrations import drafting
from tests.integrations.test_torch import MASKS, random_logits, requests
from tests.sampler import harness, test_scorer
from tests.sampler.harness import ROWS
from tpu_spec import processed_logits, recompile_guard, sample, token_logprobs, verify
from tpu_spec.torch import tensors


@pytest.fixture(autouse=True)
def _environment():
    with torchax.default_env():
        yield


def assert_same(result, expected):
    for tensor, array in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert tensor.device.type == "jax"
        np.testing.assert_allclose(tensor.jax(), array, rtol=1e-5, atol=1e-5, strict=True)


def speculate(logits, meta, positions):
    drafts = sample(logits[:, 0], meta, positions, grammar_bitmask=MASKS).token_ids
    result = verify(logits, drafts[:, None], meta, positions, return_sampling_mask=True)
    meta = meta.advance(result.token_ids)
    return result, meta, meta.finished(result.token_ids), processed_logits(logits[:, 1], meta)


@pytest.mark.parametrize("wrap", [lambda x: x, jax_jit], ids=["eager", "jax_jit"])
def test_a_step_gives_what_it_gives_in_jax_and_other_requests_compile_nothing(wrap):
    logits, step = random_logits(ROWS, 2), wrap(speculate)

    def compare(seed):
        ours, theirs = (
            harness.metadata(requests(seed), device=device).replace_row(
                7, requests(9)[0], prompt_token_ids=[]
            )
            for device in ("jax", None)
        )
        assert_same(ours.temperature, theirs.temperature)
        result = step(tensors.from_numpy(logits, "jax"), ours, torch.arange(ROWS).to("jax"))
        assert_same(result, speculate(logits, theirs, np.arange(ROWS)))

    compare(1)
    with recompile_guard():
        compare(2)


def test_the_scorer_has_gradients():
    case = logits, token_ids, temperature, masks, weights = test_scorer.random_case(has_masks=True)
    logits, temperature = (torch.tensor(x).to("jax").requires_grad_() for x in (logits, temperature))
    values = token_logprobs(logits, torch.tensor(token_ids).to("jax"), temperature, masks)
    values.backward(torch.tensor(weights).to("jax"))
    results = [x.detach().cpu() for x in (values, logits.grad, temperature.grad)]
    test_scorer.assert_results(results, test_scorer.expected_results(*case))


def test_a_head_takes_and_gives_tensors(tmp_path):
    drafting.assert_a_head_proposes_as_in_jax(torch.device("jax", 0), tmp_path)


@pytest.mark.exhaustive
def test_the_decoder_writes_the_text_of_plain_sampling(tmp_path):
    from tests.integrations.test_torch_decoder import PROMPTS, SIZES, make_model, ours, plain_text, texts

    with torchax.disable_temporarily():
        model = make_model()
        expected = [plain_text(model, *request) for request in zip(PROMPTS, drafting.FEW_TOKENS, strict=True)]
    decoder = ours.TorchDecoder(model.to("jax"), drafting.write_head(tmp_path), **SIZES)
    assert texts(decoder.generate(PROMPTS, drafting.FEW_TOKENS)) == expected
