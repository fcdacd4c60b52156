"""`train-draft` on a tiny model."""

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("optax")

from tests.engine import tiny
from tests.engine.test_drafts import PROMPT, propose_once
from tpu_spec import Engine, SamplingParams
from tpu_spec.cli.main import main
from tpu_spec.models import PagedBatch
from tpu_spec.models.head import head_logits
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.training import corpus, objective, optimise, states

pytestmark = pytest.mark.slow


def test_training_unrolls_the_head_as_serving_does(target, head):
    drafts, served = propose_once(target, head)
    model, speculator, *_ = load_pretrained(target, head, None, "float32")
    token_ids = jnp.array([PROMPT + drafts[:2]])
    batch = PagedBatch.of(jnp.array([0]), jnp.array([11]), jnp.array([[0]]), width=11, block_size=16)
    cache = [tuple(jnp.zeros(x.shape) for x in layer) for layer in model.cache_shape(1, 16)]
    output, _ = model.forward(model.params, cache, token_ids, batch)
    windows = states.Windows(
        token_ids, None, batch.positions, jnp.stack([*output.aux, output.hidden], axis=2)
    )
    unrolled = jnp.concatenate(
        [x[:, -1] for x in objective.unroll(speculator._config, speculator.params, windows)]
    )
    np.testing.assert_allclose(
        head_logits(speculator._config, speculator.params, unrolled), served, atol=3e-4
    )


def test_a_killed_run_resumes_and_its_head_has_learnt_the_target(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "MAX_ANSWER_TOKENS", 48)
    monkeypatch.setattr(corpus, "MAX_PROMPT_TOKENS", 6)
    monkeypatch.setattr(optimise, "WINDOW", 64)
    weights = tiny.model_tensors(tiny.CONFIG, 0)
    weights = {
        name: x * 0.1 if "o_proj" in name else x * 4 if "lm_head" in name else x
        for name, x in weights.items()
    }
    model, output, work = (
        tiny.save(tmp_path / "model", tiny.CONFIG, weights),
        tmp_path / "head",
        tmp_path / "head.work",
    )
    tiny.write_tokenizer(model)
    command = f"train-draft --model {model} --output {output}".split()
    command += ["--num-prompts=60", "--steps=400", "--batch-size=1", "--draft-vocab-size=250"]
    steps = []

    def cut_windows(*arguments):
        steps.append(arguments[3][0])
        if len(steps) == 120:
            raise KeyboardInterrupt
        return states.cut_windows(*arguments)

    monkeypatch.setattr(optimise, "cut_windows", cut_windows)
    assert main(command) == 130
    assert not list(output.iterdir())
    answers = (work / "answers.jsonl").read_text()
    (work / "answers.jsonl").write_text(answers[:-9])  # as if killed within a line
    assert main(command) == 0
    assert (work / "answers.jsonl").read_text() == answers
    assert (len(steps), steps[120]) == (120 + 300, steps[100])

    engine = Engine.from_pretrained(model, draft=output, max_num_seqs=1, num_speculative_tokens=3)
    outputs = engine.generate(
        [[1, token] for token in range(30, 40)], SamplingParams(temperature=0, max_tokens=30)
    )
    assert sum(len(o.token_ids) for o in outputs) / sum(o.num_target_steps for o in outputs) > 1.3

    assert main([*command, "--seed", "1"]) == 1
    assert "another seed" in capsys.readouterr().err
    assert main([*command, "--output", str(model)]) == 1
    assert "not a draft head" in capsys.readouterr().err
