"""`train-draft` on a tiny model."""

import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

pytest.importorskip("optax")

from tests.engine import tiny, tiny_tokenizers
from tests.engine.plain_dflash import DRAFTERS, transformers_model
from tests.engine.processes import environment
from tests.engine.test_drafts import PROMPT, propose_once
from tpu_spec import Engine, SamplingParams
from tpu_spec.cli.main import main
from tpu_spec.proposers.block.model import add_markov_bias, slot_logits
from tpu_spec.proposers.eagle.model import head_logits
from tpu_spec.runtime.loading import load_pretrained, read_config
from tpu_spec.text.tokenizer import Tokenizer
from tpu_spec.training import corpus, dspark_loss, eagle_loss, held_out, openings, optimise, rows, train
from tpu_spec.training.recipes import RECIPES
from tpu_spec.training.rows import Conversation
from tpu_spec.training.states import target_states

# Left by version 0.1.0 after 50 of the steps of `OLD_COMMAND`, less its recorded states, which nothing reads.
OLD_WORK = Path(__file__).with_name("old_work_folder")
OLD_COMMAND = "train-draft --model model --output head --num-prompts 8 --steps 52 --draft-vocab-size 64"
# Left by the release d16adfa after all the steps of this command, with the head that it made.
SECOND_WORK = Path(__file__).with_name("second_work_folder")
SECOND_COMMAND = (
    "train-draft --output head --num-prompts 4 --max-tokens 8 --batch-size 1 --steps 2 --draft-vocab-size 64"
)


def write_learnable_model(folder, **sizes):
    """Its next token depends mostly on the last one."""
    weights = tiny.model_tensors(tiny.CONFIG | sizes, 0)
    gains = {name: 0.1 if "o_proj" in name else 4 if "lm_head" in name else 1 for name in weights}
    tiny.save(folder, tiny.CONFIG | sizes, {name: x * gains[name] for name, x in weights.items()})
    tiny.write_tokenizer(folder)
    return folder


def states_of(target, aux_layers, *sequences):
    batch = rows.lay_out([[Conversation(x, 1) for x in sequences]], 64, np.random.default_rng(0))
    config = read_config(target)
    compute = jax.jit(target_states, static_argnums=(0, 2))
    return batch, compute(
        config, load_pretrained(target, None, None, "float32").model.params, aux_layers, batch
    )


def test_every_conversation_is_seen_whole_in_each_epoch_and_rows_are_full():
    conversations = [Conversation([index] * length, 2) for index, length in enumerate((300, 3, 200, 320, 64))]
    width, whole = rows.row_width(conversations), []
    for row in rows.shuffled_rows(conversations, width, seed=0):
        token_ids, places, _, is_answer = (x[0] for x in rows.lay_out([row], width, np.random.default_rng(0)))
        assert ((np.diff(places) == 1) | (places[1:] == 0)).all()
        assert (is_answer == (places >= 2)).all()
        whole += [
            i for i, place in zip(token_ids, places, strict=True) if place + 1 == len(conversations[i][0])
        ]
        if len(whole) >= 15:
            break
    assert [sorted(whole[first : first + 5]) for first in (0, 5, 10)] == [[0, 1, 2, 3, 4]] * 3


def test_a_quarter_of_the_written_prompts_set_a_task_on_a_passage():
    written, short = (openings.openings(400, with_passages=x) for x in (True, False))
    passages = [x for x, usual in zip(written, short, strict=True) if x != usual]
    assert 70 < len(passages) < 130
    assert all(f"{x.text} {{braces}}" in x.message(" {braces}") for x in passages)
    assert min(x.max_tokens for x in passages) > openings.MAX_PROMPT_TOKENS
    assert written[:50] == openings.openings(50, with_passages=True)


@pytest.mark.parametrize(("count", "num_held"), [(32, 0), (60, 1), (2000, 20), (48_000, 64)])
def test_held_out_prompts_are_not_trained_on(count, num_held):
    kept, prompts = held_out.split([Conversation([index, 0], 1) for index in range(count)])
    assert len(prompts) == num_held
    assert sorted([x.token_ids[:1] for x in kept] + prompts) == [[index] for index in range(count)]


@pytest.mark.slow
def test_states_in_a_shared_row_are_those_of_each_conversation_alone(tmp_path):
    torch = pytest.importorskip("torch")
    target = tiny.write_model(tmp_path, model_type="mistral", sliding_window=5)
    _, states = states_of(target, (0, 1), [5, 6, 7], PROMPT)
    expected = transformers_model(target)(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(states[:, 3:12], np.stack(expected, axis=2), atol=1e-4)


@pytest.mark.slow
def test_training_unrolls_the_head_as_serving_does(target, head, monkeypatch):
    monkeypatch.setattr(eagle_loss, "_QUERIES_AT_ONCE", 5)
    drafts, served = propose_once(target, head)
    speculator = load_pretrained(target, head, None, "float32").proposer

    @jax.jit
    def unrolled(weights, batch, states):
        outputs = eagle_loss.unroll(speculator._config, weights, batch, states)
        return head_logits(
            speculator._config, weights, jnp.concatenate([x[:, len(PROMPT) - 2] for x in outputs])
        )

    inputs = states_of(target, speculator.aux_layers, PROMPT + drafts)
    np.testing.assert_allclose(unrolled(speculator.params, *inputs), served, atol=3e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_heads_gradient_needs_memory_in_proportion_to_the_row(target, head):
    speculator = load_pretrained(target, head, None, "float32").proposer

    def total(weights, batch, states):
        return sum(x.sum() for x in eagle_loss.unroll(speculator._config, weights, batch, states))

    def temporaries(width):
        batch = rows.lay_out([[]], width, np.random.default_rng(0))
        states = np.zeros((1, width, 4, tiny.WIDTH), np.float32)
        lowered = jax.jit(jax.grad(total, allow_int=True)).lower(speculator.params, batch, states)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 5 * temporaries(2048)


@pytest.mark.slow
def test_training_runs_a_block_as_the_plain_implementation_does(tmp_path, target):
    plain, sequence = DRAFTERS["DeepSpec"], PROMPT + list(range(20, 27))
    speculator = load_pretrained(target, plain.save(tmp_path), None, "float32").proposer

    @jax.jit
    def logits(weights, batch, states):
        hidden = dspark_loss.run_anchors(speculator._config, weights, batch, states, jnp.array([[1, 11]]))[
            0, 1
        ]
        slots = slot_logits(speculator._config, weights, hidden)
        return add_markov_bias(weights, slots, jnp.array(sequence[8:15]))

    actual = logits(speculator.params, *states_of(target, speculator.aux_layers, [5, 6, 7], sequence))
    np.testing.assert_allclose(actual, plain.draft_logits(target, PROMPT, sequence[9:]), atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "--draft-type=dspark --num-layers=1 --markov-rank=32",
        pytest.param("--draft-type=eagle3", marks=pytest.mark.exhaustive),
    ],
)
def test_a_killed_run_resumes_and_has_learnt_the_target(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.setattr(openings, "MAX_PROMPT_TOKENS", 6)
    monkeypatch.setattr(rows, "_MIN_WIDTH", 128)
    monkeypatch.setitem(RECIPES, "small", RECIPES["small"]._replace(tokens_per_step=256))
    model, output, work = write_learnable_model(tmp_path / "model"), tmp_path / "head", tmp_path / "head.work"
    command = f"train-draft --model {model} --output {output} {kind} --max-tokens=48".split()
    command += ["--num-prompts=60", "--steps=300", "--batch-size=1", "--draft-vocab-size=250"]
    batches = []

    def lay_out(conversations, *arguments):
        if len(conversations[0]) > 1:  # the sample for the scales has one in a row
            batches.append(conversations)
            if len(batches) == 120:
                raise KeyboardInterrupt
        return rows.lay_out(conversations, *arguments)

    monkeypatch.setattr(optimise, "lay_out", lay_out)
    assert main(command) == 130
    assert not list(output.iterdir())
    answers = (work / "answers.jsonl").read_text()
    monkeypatch.setattr(train, "_recipe_of_device", lambda: "large")  # the run keeps its own
    assert main([*command, f"--model={model}/"]) == 0
    assert (work / "answers.jsonl").read_text() == answers
    printed = capsys.readouterr().err
    assert "\r" not in printed  # a progress bar is for a terminal
    reports = dict(re.findall(r"Step (\d+): ([\d.]+) tokens a step.* 1 held-out", printed))
    assert list(reports) == ["60", "120", "180", "240", "300"]
    assert float(reports["300"]) > float(reports["60"]) >= 1
    assert (len(batches), batches[120]) == (120 + 200, batches[100])
    assert len(list(work.glob("*.npz"))) == 1  # older checkpoints do not pile up

    engine = Engine.from_pretrained(model, draft=output, max_num_seqs=1, num_speculative_tokens=3)
    outputs = engine.generate(
        [[1, token] for token in range(30, 40)], SamplingParams(temperature=0, max_tokens=30)
    )
    assert sum(len(o.token_ids) for o in outputs) / sum(o.num_target_steps for o in outputs) > 1.3

    for flags, named in (
        (["--seed=1"], "another seed"),
        (["--max-tokens=49"], "another max_tokens"),
        ([f"--output={model}"], "not a draft head"),
        (["--draft-type=eagle3", "--num-layers=2"], "needs --draft-type dspark"),
    ):
        assert main([*command, *flags]) == 1
        assert named in capsys.readouterr().err


@pytest.mark.slow
def test_the_first_versions_work_folder_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_learnable_model(tmp_path / "model", hidden_size=8, intermediate_size=8, num_attention_heads=2)
    work = Path(shutil.copytree(OLD_WORK, "head.work"))
    expected = load_file(work / "finished.safetensors")  # what that version went on to make
    assert main(OLD_COMMAND.split()) == 0
    assert (work / "answers.jsonl").read_text() == (OLD_WORK / "answers.jsonl").read_text()
    actual = load_file("head/model.safetensors")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():  # the last two steps see other batches, at a rate close to 0
        np.testing.assert_allclose(actual[name].astype(float), tensor.astype(float), rtol=0.02, atol=1e-3)


@pytest.mark.slow
def test_the_second_releases_work_folder_resumes_under_another_spelling_of_its_model(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    shutil.copytree(write_learnable_model(tmp_path / "model", **sizes), "copy")
    work = Path(shutil.copytree(SECOND_WORK, "head.work"))
    assert main([*SECOND_COMMAND.split(), "--model=copy"]) == 1  # its weights were not recorded
    assert "another model" in capsys.readouterr().err
    assert main([*SECOND_COMMAND.split(), "--model=./model/"]) == 0
    for path in SECOND_WORK.iterdir():
        assert path.name == "run.json" or (work / path.name).read_bytes() == path.read_bytes()
    actual = load_file("head/model.safetensors")
    for name, tensor in load_file(work / "finished.safetensors").items():
        np.testing.assert_allclose(actual[name].astype(float), tensor.astype(float), rtol=0.02)

    tiny.write_model(tmp_path / "model", seed=1, **sizes)
    assert main([*SECOND_COMMAND.split(), "--model=model"]) == 1
    assert "another model" in capsys.readouterr().err
    monkeypatch.setattr(train, "fit", mock.Mock(side_effect=KeyboardInterrupt))
    assert main([*SECOND_COMMAND.split(), "--model=copy"]) == 130


def test_a_damaged_checkpoint_is_trained_again(tmp_path):
    path, initial = tmp_path / "head.npz", (0, np.zeros(500))
    np.savez(path, 7, np.ones(500))
    assert optimise._restore(path, initial)[0] == 7
    whole = path.read_bytes()
    for data in (b"", whole[:3], whole[:-30], bytes(len(whole)), whole[:2000] + bytes(99) + whole[2099:]):
        path.write_bytes(data)
        with pytest.warns(UserWarning, match="head.npz is damaged"):
            assert optimise._restore(path, initial) is initial


def test_a_written_prompt_fits_however_many_tokens_its_text_takes(tmp_path):
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(tmp_path, chat_template=tiny.CHAT_TEMPLATE))
    stray_byte, answered = tokenizer.encode("é")[-1], []

    def stream(prompts, params):
        answered[:] = prompts
        for index, own in enumerate(params):
            output = types.SimpleNamespace(token_ids=[stray_byte] * own.max_tokens)
            yield types.SimpleNamespace(request_id=index, output=output)

    written = openings.openings(40, with_passages=False)
    allowed = max(corpus.prompt_lengths(tokenizer, written))
    for limit, is_whole in ((allowed + 1, True), (150, False)):
        (work := tmp_path / str(limit)).mkdir()
        engine = types.SimpleNamespace(stream=stream, max_model_len=limit, vocab_size=tiny.VOCAB)
        corpus.write_corpus(engine, tokenizer, work, written, 24, 0)
        assert (len(answered), max(map(len, answered)) < limit) == (40, True)
        assert {tokenizer.decode(x).count("\ufffd") == openings.MAX_PROMPT_TOKENS for x in answered} == {
            is_whole
        }


@pytest.mark.slow
def test_answers_run_past_224_tokens_and_only_lost_lines_are_written_again(tmp_path, target):
    pretrained = load_pretrained(target, None, None, "float32")
    engine = Engine(pretrained.model, max_num_seqs=1, max_model_len=384)
    arguments = (engine, pretrained.tokenizer, tmp_path, ["a", "b"], 300, 0)
    conversations, log = corpus.write_corpus(*arguments), tmp_path / "answers.jsonl"
    answers = log.read_text()
    assert [len(json.loads(line)[1]) for line in answers.splitlines()] == [300, 300]
    first, second = answers.splitlines(keepends=True)
    engine.default_sampling_params = SamplingParams(top_k=1)  # the corpus has its own settings
    for damaged in (answers[:-9], first + "\0" * 40 + "\n", "\0" * 8 + second + first, first + "[1, 2]\n"):
        log.write_text(damaged)
        before = engine.stats().num_output_tokens
        assert (corpus.write_corpus(*arguments), log.read_text()) == (conversations, answers)
        assert engine.stats().num_output_tokens - before == 300


@pytest.mark.slow
def test_training_on_two_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "tests/engine/training_on_two_devices.py"]
    result = subprocess.run(command, env=environment(num_devices=2), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
