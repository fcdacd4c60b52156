"""The `speculators` package gives the same draft logits. This runs only where it is installed."""

import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.test_drafts import PROMPT, plain_head, propose_once

speculators, torch = pytest.importorskip("speculators"), pytest.importorskip("torch")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"norm_before_residual": True, "norm_before_fc": True},
        {"model_type": "qwen3", "qk_norm": True, "fc_norm": True, "norm_output": True},
    ],
)
def test_draft_logits_equal_the_packages(tmp_path, target, flags):
    settings, tensors = tiny.eagle3_head("layers.0", **flags)
    config = tiny.in_speculators_format(settings)
    drafts, logits = propose_once(target, tiny.save(tmp_path, config, tensors))

    config["speculators_config"] = {
        "algorithm": "eagle3",
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy"}],
        "verifier": {"name_or_path": str(target), "architectures": ["LlamaForCausalLM"]},
    }
    package_config = speculators.SpeculatorModelConfig.from_dict(config)
    package_config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.Eagle3DraftModel(package_config).eval()
    assert not model.load_state_dict(
        {name: torch.tensor(x) for name, x in tensors.items()}, strict=False
    ).unexpected_keys
    rows = []
    model.lm_head.register_forward_hook(lambda _, __, output: rows.append(output[0, len(PROMPT) - 2]))

    # It unrolls as in training: each step shifts the tokens by one, so the drafts go after the prompt.
    tokens = PROMPT + drafts[:-1]
    layers, _ = plain_head("eagle3", settings, tensors, target).target_states(tokens[:-1])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        token_ids = torch.tensor([tokens[1:]])
        model(torch.cat(layers, dim=1)[None], token_ids, torch.zeros_like(token_ids), ttt_steps=len(drafts))
    np.testing.assert_allclose(logits[:, ::3], torch.stack(rows), atol=3e-4)
