"""Compiles the Triton kernels for an H100, which needs no GPU. It must run outside Triton's interpreter."""

import sys
import time

import torch
import triton
from triton.backends.compiler import GPUTarget

import tpu_spec
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, torch_devices
from tpu_spec.integrations import torch_cuda
from tpu_spec.triton_kernels import launch


class AbsentH100:
    """The driver, as far as compiling needs it."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_instead_of_launching(report):
    triton.runtime.driver.set_active(AbsentH100())
    torch_devices.runner_for = lambda device: torch_cuda.call
    compile_and_launch = triton.JITFunction.run

    def run(kernel, *arguments, warmup, **options):
        start = time.process_time()
        report(compile_and_launch(kernel, *arguments, warmup=True, **options), time.process_time() - start)

    triton.JITFunction.run = run


def call(name, dtype, vocab_size, rows=4):
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams()], rows, vocab_size, device="cpu")
    logits, positions = torch.zeros(rows, 5, vocab_size, dtype=dtype), torch.zeros(rows, dtype=torch.int32)
    drafts = torch.zeros(rows, 4, dtype=torch.int32)
    if name == "sample":
        tpu_spec.sample(logits[:, 0], meta, positions)
    elif name == "others":
        tpu_spec.processed_logits(logits[:, 0], meta.advance(drafts))
        bare, plan = (
            launch.Inputs(logits[:, 0], draw_params=positions.repeat(6, 1).T),
            launch.Plan(vocab_size=vocab_size),
        )
        launch.launch(bare, plan, positions, positions.new_empty(launch.scratch_shape(bare, plan)))
    elif name == "everything":
        tpu_spec.verify(
            logits.flatten(0, 1),
            drafts,
            meta,
            positions,
            draft_logits=logits[:, 1:],
            method="block",
            grammar_bitmask=torch.zeros(rows * 5, -(-vocab_size // 32), dtype=torch.int32),
            logprobs_mode="processed",
            cu_num_logits=torch.arange(rows + 1) * 5,
            in_prefill=positions > 0,
        )
    else:
        tpu_spec.verify(logits, drafts, meta, positions, draft_logits=logits[:, 1:], method=name)


if __name__ == "__main__":
    compile_instead_of_launching(lambda kernel, _: print(kernel.name, len(kernel.asm["cubin"])))
    call(sys.argv[1], getattr(torch, sys.argv[2]), int(sys.argv[3]))
