"""Compiles the Triton kernels for an H100, which needs no GPU. It must run outside Triton's interpreter."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from tpu_spec.triton_kernels import draw


def compile_kernels(dtype, vocab_size):
    num_spans = triton.cdiv(vocab_size, 4096)
    constants = {
        "SCRATCH_STRIDE": draw.scratch_shape(1, vocab_size)[1],
        "VOCAB_SIZE": vocab_size,
        "NUM_SPANS": num_spans,
        "PADDED_SPANS": triton.next_power_of_2(num_spans),
    }
    types = {"logits_ptr": f"*{dtype}", "row_stride": "i32"} | dict.fromkeys(constants, "constexpr")
    for kernel in (draw._summarise, draw._select):
        signature = {name: types.get(name, "*i32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(
            kernel, signature, {k: v for k, v in constants.items() if k in signature}
        )
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8})
        print(kernel.__name__, len(compiled.asm["cubin"]))


if __name__ == "__main__":
    compile_kernels(sys.argv[1], int(sys.argv[2]))
