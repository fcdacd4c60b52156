"""Real TorchTPU, as far as it goes without a TPU.

Its device is registered but never opened. The calls take torch's fake tensors there, so `jax_op` exports each
program and returns shapes. The real TPU compiler then compiles what was exported.
"""

import jax
import pytest

from tpu_spec import SamplingParams, sample, verify
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.compilation import topology
from tpu_spec.torch import tpu

loader = pytest.importorskip("torch_tpu._loader")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

ROWS, VOCAB, DEVICE = 8, 4096, "tpu:0"


@pytest.fixture(
    params=[
        ("TPU v5e", "v5e:2x2"),
        pytest.param(("TPU v4", "v4:2x2x1"), marks=pytest.mark.exhaustive),
        pytest.param(("TPU v5p", "v5p:2x2x1"), marks=pytest.mark.exhaustive),
        pytest.param(("TPU v6e", "v6e:2x2"), marks=pytest.mark.exhaustive),
        pytest.param(("TPU v7", "tpu7x:2x2x1"), marks=pytest.mark.exhaustive),
    ],
    ids=lambda pair: pair[1],
)
def chip(request, monkeypatch):
    name, slice_name = request.param
    loader._init_device("tpu")  # as its import does where it finds a TPU
    monkeypatch.setattr(loader.hardware, "get_tpu_device_name", lambda: name)
    tpu._chip.cache_clear()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        yield topology.describe_chips(slice_name)[0]


@pytest.fixture
def exported(monkeypatch):
    """The programs that `jax_op` has exported."""
    programs, export = [], jax.export.export

    def recording(*args, **kwargs):
        def run(*shapes):
            programs.append(export(*args, **kwargs)(*shapes))
            return programs[-1]

        return run

    monkeypatch.setattr(jax.export, "export", recording)
    tpu._operator.cache_clear()
    return programs


def compiled_text(program, chip):
    with topology.compiling_for(chip) as sharding:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in program.in_avals]
        return jax.jit(program.call).lower(shapes).compile().as_text()


def test_a_step_is_operators_that_hold_the_kernel_and_compile(chip, exported):
    described = tpu._chip().abstract_device
    assert (described.device_kind, described.num_cores) == (chip.device_kind, chip.num_cores)
    logits = torch.empty(ROWS, 2, VOCAB, dtype=torch.bfloat16, device=DEVICE)
    positions = torch.empty(ROWS, dtype=torch.int64, device=DEVICE)
    meta = Metadata.from_params([SamplingParams(top_p=0.9)], ROWS, VOCAB, device=DEVICE)
    drafts = sample(logits[:, 0], meta, positions).token_ids
    result = verify(logits, drafts[:, None], meta, positions)
    meta = meta.advance(result.token_ids).replace_row(1, SamplingParams(seed=1))
    assert (result.token_ids.shape, result.token_ids.dtype) == ((ROWS, 2), torch.int32)
    assert {x.device.type for x in jax.tree.leaves((result, meta, meta.finished(drafts)))} == {"tpu"}
    has_kernel = ["tpu_custom_call" in compiled_text(program, chip) for program in exported]
    assert has_kernel[:3] == [True, True, False]

    num_operators = tpu._operator.cache_info().currsize
    sample(logits[:, 1], meta, positions, stream=3)
    assert tpu._operator.cache_info().currsize == num_operators
    with pytest.raises(ValueError, match="implementation='reference'"):
        sample(logits[:, 0], meta, positions, implementation="reference")
