"""The `dflash` and `speculators` packages give the same drafts. Each test runs only where its package is."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.plain_dflash import DRAFTERS, MASK, SLIDING, transformers_model, z_lab
from tests.engine.test_drafters_in_engine import recording_engine
from tests.engine.test_drafts import PROMPT, propose_once
from tpu_spec import SamplingParams
from tpu_spec.cli.main import main

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def train_with_the_package(drafter, target, texts):
    states = torch.cat(target(texts, output_hidden_states=True).hidden_states[1:], dim=-1)
    optimizer = torch.optim.Adam(drafter.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
    for step in range(1500):
        anchor = 2 + step % (texts.shape[1] - 6)
        block = texts[:, anchor : anchor + 5]
        hidden = drafter(
            position_ids=torch.arange(anchor + 5)[None],
            noise_embedding=target.model.embed_tokens(torch.where(torch.arange(5) == 0, block, MASK)),
            target_hidden=states[:, :anchor],
        )
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(target.lm_head(hidden[:, 1:]).mT, block[:, 1:]).backward()
        optimizer.step()
        schedule.step()


def test_a_trained_drafters_drafts_and_steps_equal_the_dflash_packages(tmp_path, target):
    package, model = pytest.importorskip("dflash.model"), transformers_model(target)
    torch.manual_seed(0)
    drafter = package.DFlashDraftModel(transformers.Qwen3Config(**z_lab(**SLIDING)))
    texts = prompts = torch.randint(10, tiny.VOCAB, (6, 6))
    for _ in range(30):
        texts = torch.cat([texts, model(texts).logits[:, -1:].argmax(-1)], dim=1)
    train_with_the_package(drafter, model, texts)
    drafter.save_pretrained(tmp_path)

    engine, recorder = recording_engine(target, tmp_path, num_speculative_tokens=4, num_blocks=None)
    passes, total_steps = [], 0

    def record(_, arguments, options):
        passes.append((int(options["position_ids"][0, 0]), arguments[0][0, 1:].tolist()))

    with model.register_forward_pre_hook(record, with_kwargs=True):
        for prompt in prompts:
            passes.clear()
            # The package shortens its block near the end, so it runs further than is compared.
            text = drafter.spec_generate(model, prompt[None], 50, None)[0, 6:46].tolist()
            theirs = [(anchor, drafts) for anchor, drafts in passes[1:] if anchor < 45]
            recorder.steps = []
            (output,) = engine.generate([prompt.tolist()], SamplingParams(temperature=0, max_tokens=40))
            jax.effects_barrier()
            assert (output.token_ids, output.num_target_steps) == (text, 1 + len(theirs))
            assert [(len(sequence) - 1, drafts) for sequence, drafts, _ in recorder.steps] == [
                (anchor, drafts[: 44 - anchor]) for anchor, drafts in theirs if anchor < 44
            ]
            total_steps += output.num_target_steps
    assert 6 * 40 / total_steps > 1.5


def logits_of_speculators(folder, target, drafts):
    """Runs the package's training pass with one anchor, at the end of `PROMPT`."""
    package, model = pytest.importorskip("speculators"), transformers_model(target)
    config = package.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    drafter = package.SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()

    tokens = torch.tensor([PROMPT + drafts + [0] * config.block_size])
    # In vLLM, which serves this format, the last state has not been through the final norm.
    unnormed = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
        states = [*model(tokens, output_hidden_states=True).hidden_states[:-1], *unnormed]
    aux = torch.cat([states[layer] for layer in config.aux_hidden_state_layer_ids], dim=-1)
    is_anchor = (torch.arange(tokens.shape[1]) == len(PROMPT) - 1)[None]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        hidden, logits, _, _, places = drafter._backbone_forward(
            aux, tokens, is_anchor, states[-1], torch.zeros_like(tokens), max_anchors=1
        )
        logits += drafter.markov_head.block_bias(prev_token_ids=tokens[:, places], hidden_states=hidden)
    return logits[0, : len(drafts)].numpy()


@pytest.mark.parametrize("is_causal", [True, False])
def test_dsparks_logits_equal_the_speculators_packages(tmp_path, target, is_causal):
    pytest.importorskip("speculators")
    plain = DRAFTERS["speculators, DSpark"]
    verifier = {"name_or_path": str(target), "architectures": ["LlamaForCausalLM"]}
    methods = {"default_proposal_method": "greedy", "proposal_methods": [{"proposal_type": "greedy"}]}
    changes = {
        "speculators_config": {"algorithm": "dspark", "verifier": verifier} | methods,
        "sliding_window_non_causal": not is_causal,
    }
    folder = dataclasses.replace(plain, config=plain.config | changes).save(tmp_path)
    drafts, logits = propose_once(target, folder, num_drafts=4)
    expected = logits_of_speculators(folder, target, drafts)
    np.testing.assert_allclose(logits[:, plain.target_ids], expected, atol=3e-4)


@pytest.mark.exhaustive
def test_speculators_loads_a_trained_dspark_and_gives_the_same_logits(tmp_path, target):
    pytest.importorskip("speculators")
    folder, sizes = tmp_path / "dspark", "--num-layers=2 --markov-rank=8 --draft-vocab-size=100"
    command = f"train-draft --model={target} --output={folder} --draft-type=dspark {sizes}"
    assert main([*command.split(), "--num-prompts=4", "--max-tokens=40", "--batch-size=1", "--steps=30"]) == 0
    drafts, logits = propose_once(target, folder, num_drafts=7)
    expected = logits_of_speculators(folder, target, drafts)
    np.testing.assert_allclose(logits[:, np.isfinite(logits[0])], expected, atol=3e-4)
