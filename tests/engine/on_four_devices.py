"""test_parallel.py runs this in a process with four CPU devices."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from scripts.benchmarks import step_cost
from tests.engine import tiny
from tests.engine.plain_dflash import DRAFTERS
from tests.engine.test_drafters_follow import assert_same_weights
from tests.engine.test_drafts import LAYOUTS, mtp_model, propose_once
from tests.engine.test_models import chunked_logits
from tests.tpu_lowering import lowered_for_tpu
from tpu_spec import Capacities, EagleSpeculator, Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.models.checkpoint import Tensors
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.devices import tensor_parallel_mesh
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.programs import Programs

ODD = {"vocab_size": 301, "intermediate_size": 50}


@pytest.mark.parametrize(
    ("chips", "overrides"),
    [
        (2, {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, **ODD}),
        (4, {"num_attention_heads": 6, "attention_bias": True, "mlp_bias": True, **ODD}),
        (3, {"model_type": "qwen3"}),
    ],
)
def test_sizes_that_do_not_divide_give_the_same_logits(tmp_path, chips, overrides):
    expected = chunked_logits(tiny.write_model(tmp_path, **overrides))
    actual = chunked_logits(tmp_path, mesh=tensor_parallel_mesh(chips))
    np.testing.assert_allclose(actual[..., : expected.shape[-1]], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["sharing", "mtp", "model", "speculators, DSpark"])
def test_each_kind_of_draft_gives_the_same_drafts(tmp_path, target, kind):
    if kind == "sharing":
        model, draft = target, tiny.save(tmp_path, *LAYOUTS["speculators, sharing"][2:])
    elif kind in DRAFTERS:
        model, draft = target, DRAFTERS[kind].save(tmp_path)
    elif kind == "mtp":
        model, draft = tiny.save(tmp_path, *mtp_model("mimo", **ODD)), "mtp"
    else:
        model, draft = target, tiny.write_model(tmp_path, 1, vocab_size=299)
    expected = propose_once(model, draft)
    drafts, logits = propose_once(model, draft, mesh=tensor_parallel_mesh(3))
    assert drafts == expected[0]
    np.testing.assert_allclose(logits, expected[1], atol=1e-4)


def test_a_head_follows_a_target_whose_mesh_has_explicit_axes(tmp_path, target):
    config, tensors = tiny.eagle3_head()
    folder = tiny.save(
        tmp_path / "head", config, tiny.without(tensors, "lm_head.weight", "embed_tokens.weight")
    )
    mesh = jax.make_mesh((2,), ("tp",), (jax.sharding.AxisType.Explicit,))

    def engine_for(model):
        model = load_pretrained(model, None, None, "float32").model
        params = jax.device_put(model.params, jax.NamedSharding(mesh, jax.P()))
        tables = {"embedding": params.embedding, "lm_head": params.lm_head.weight}
        head = EagleSpeculator.from_pretrained(folder, num_target_layers=2, **tables)
        return Engine(dataclasses.replace(model, params=params), proposer=head), params

    (engine, _), (expected, params) = map(engine_for, (target, tiny.write_model(tmp_path / "new", seed=5)))
    with record_compiles() as compiles:
        engine.update_weights(params)
    assert compiles == []
    assert_same_weights(engine, expected)


def test_a_part_of_the_weights_reaches_each_chip_of_an_engine_that_slept(tmp_path):
    config = tiny.CONFIG | {"num_attention_heads": 6, "attention_bias": True, **ODD}
    old = tiny.model_tensors(config, 0)
    part = {name: -x for name, x in old.items() if re.search("q_proj|v_proj|up_proj|down_proj", name)}
    engine, expected = (
        Engine.from_pretrained(tiny.save(tmp_path / name, config, tensors), tensor_parallel_size=4)
        for name, tensors in {"old": old, "new": old | part}.items()
    )
    with record_compiles() as compiles:
        engine.sleep(weights="offload")
        engine.update_weights(part.items(), partial=True)
        engine.wake_up()
    assert compiles == []
    assert_same_weights(engine, expected)
    assert [x.sharding for x in engine._runner.weights] == [x.sharding for x in expected._runner.weights]


def test_no_chip_holds_and_no_read_fetches_a_whole_matrix(target, head, monkeypatch):
    shares, read = {}, Tensors.read

    def spy(self, name, shape, *arguments, **options):
        part = read(self, name, shape, *arguments, **options)
        shares[name] = part.size / np.prod(shape) if len(shape) == 2 else 0
        return part

    monkeypatch.setattr(Tensors, "read", spy)
    model, proposer, *_ = load_pretrained(target, head, None, "bfloat16", mesh=tensor_parallel_mesh(2))
    assert {name for name, share in shares.items() if share > 0.5} == {"fc.weight"}
    spread = [
        model.params,
        proposer.params._replace(fc=None),
        model.cache_shape(4, 4),
        proposer.cache_shape(4, 4),
    ]
    for array in jax.tree.leaves(spread):
        assert array.ndim == 1 or 2 * np.prod(array.sharding.shard_shape(array.shape)) == array.size


def test_the_engine_draws_with_the_tpu_kernel_on_a_mesh(target, head):
    options = {
        "draft": head,
        "method": "block",
        "max_num_seqs": 4,
        "min_batch_bucket": 4,
        "max_model_len": 64,
    }
    params = [SamplingParams(seed=seed, max_tokens=12, top_k=20, frequency_penalty=0.5) for seed in range(4)]
    on_mesh, on_one_device = (
        Engine.from_pretrained(target, max_prefill_seqs=1, **options, **how).generate([[5, 6, 7]] * 4, params)
        for how in ({"tensor_parallel_size": 4, "implementation": "pallas"}, {})
    )
    assert [len(output.token_ids) for output in on_mesh] == [12] * 4
    assert [output.token_ids for output in on_mesh] == [output.token_ids for output in on_one_device]


def test_the_engine_counts_its_fallback_rows(target):
    engine = Engine.from_pretrained(
        target,
        tensor_parallel_size=2,
        max_num_seqs=2,
        min_batch_bucket=2,
        max_prefill_seqs=1,
        max_model_len=64,
        implementation="pallas",
        capacities=Capacities(max_logprobs=130),
    )
    engine.generate([[5, 6, 7]], SamplingParams(seed=0, top_k=200, max_tokens=12, ignore_eos=True))
    assert engine.stats().num_fallback_rows == 0
    # Logprobs of more than 128 tokens do not fit the kernel's results.
    engine.generate([[5, 6, 7]], SamplingParams(seed=0, logprobs=130, max_tokens=12, ignore_eos=True))
    assert engine.stats().num_fallback_rows == 12


@pytest.mark.parametrize(
    ("kind", "method", "implementation"), [("head", "coupled", "pallas"), ("model", "rejection", "xla")]
)
def test_a_step_gathers_nothing_but_the_samplers_results(tmp_path, kind, method, implementation):
    head = {"draft_vocab_size": 6144, "num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    tiny.write_configs(tmp_path, tiny.CONFIG | {"vocab_size": 8192}, head)
    where = {"mesh": tensor_parallel_mesh(4), "shapes_for": "cpu"}
    model, proposer, *_ = load_pretrained(tmp_path / "model", tmp_path / kind, None, "float32", **where)
    config = EngineConfig(method=method, implementation=implementation, max_num_seqs=8, max_model_len=64)
    text = Programs(FusedStep(model, proposer, config))["decode 8"].compile().as_text()
    gathers = re.findall(r'= (\w+)\[.* all-gather\(.*op_name=".*/(.*?)"', text)
    # The compiler names a gather of its own making after the operation that needs it.
    assert set(gathers) == {("s32", "all_gather")}


@pytest.mark.parametrize("method", ["coupled", "block"])
def test_the_dspark_step_lowers_for_a_tpu_mesh_with_every_kernel(tmp_path, method):
    """Unlike compiling, this needs no libtpu. It refuses a kernel that is outside a `shard_map`."""
    folders = tiny.write_configs(tmp_path, step_cost.QWEN3_8B, step_cost.DSPARK)
    mesh = tensor_parallel_mesh(4)
    target, drafter, *_ = load_pretrained(*folders, None, None, mesh=mesh, shapes_for="tpu")
    step = FusedStep(target, drafter, EngineConfig(num_speculative_tokens=7, method=method))
    with jax.set_mesh(mesh):
        program = Programs(step)["decode 8"]
        text = lowered_for_tpu(program.function, *program.arguments)
    kernels = re.findall(r'kernel_name = "(\w+)', text)
    assert {"ragged_paged_attention_kernel", "tpu_spec_context_attention"} < set(kernels)
    assert kernels.count("tpu_spec_draw") == 2  # for the drafts and for the target's rows
