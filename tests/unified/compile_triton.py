"""Runs the Triton backend forwards and backwards, compiling each kernel for sm_90 in place of starting it."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.unified.primitives import ATTENTION, attention_case
from unified.ops import gpu, on_triton

TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}


class Compiling:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps, **constants):
        given = dict(zip(self.kernel.arg_names, args, strict=False))
        # As at a launch, None and 1 become constants.
        constants |= {name: arg for name, arg in given.items() if arg is None or (isinstance(arg, int) and arg == 1)}
        types = {
            name: "constexpr"
            if name in constants
            else "i32"
            if isinstance(given[name], int)
            else TYPES[given[name].dtype]
            for name in self.kernel.arg_names
        }
        source = ASTSource(self.kernel, types, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}).asm["cubin"]
        print(self.kernel.__name__)


if __name__ == "__main__":
    launch = gpu.launch
    gpu.launch = lambda kernel, *args, **constants: launch(Compiling(kernel), *args, **constants)
    for case in (ATTENTION[0], *ATTENTION[2:4]):
        edges, score, values, _ = attention_case(*case)
        on_triton.attend(edges, score, values, torch.ones_like(score.bias)).sum().backward()
    on_triton.aggregate(edges, values, score.bias, [torch.ones(n) for n in (6, 11, 6)]).sum().backward()
    on_triton.aggregate(edges, values.double(), None, [None] * 3).sum().backward()
