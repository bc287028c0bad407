"""Makes Inductor note, in each Triton kernel that it writes, how much of each tensor the kernel touches.

A kernel may be handed a whole matrix and read a third of its columns. Only the compiler knows that, and
traffic.py needs it when the kernel runs. It is kept as a share, which holds for any number of tokens.
"""

import math
from typing import Any

SHARES = "simulated_shares"  # the key in the kernel's `inductor_meta`: a number for each tensor argument


def install(codegen: Any) -> None:
    """`codegen` is the module torch._inductor.codegen.triton."""
    write_kernel = codegen.TritonKernel.codegen_kernel

    def write_kernel_with_shares(kernel: Any, *args: Any, **kwargs: Any) -> str:
        common = type(kernel).inductor_meta_common
        kernel.inductor_meta_common = lambda: common() | {SHARES: _shares(kernel, codegen.V.graph)}
        return write_kernel(kernel, *args, **kwargs)

    codegen.TritonKernel.codegen_kernel = write_kernel_with_shares


def _shares(kernel: Any, graph: Any) -> list[float]:
    from torch._inductor.dependencies import MemoryDep

    def elements(expression: Any) -> int:
        return graph.sizevars.optimization_hint(expression)

    parameters, buffers, _, _ = kernel.args.python_argdefs()
    accesses = kernel.features.buf_accesses()
    iterations = elements(math.prod(kernel.numels.values()))
    shares = []
    for parameter, buffer in zip(parameters, buffers, strict=True):
        if parameter.name.startswith("in_out_ptr"):
            shares.append(2.0)
        elif isinstance(buffer, str) and buffer in accesses:
            # By index, since fused operators that read the same elements load them once.
            places = {each.index: each for each in accesses[buffer] if isinstance(each, MemoryDep)}
            touched = sum(min(elements(each.get_numel()), iterations) for each in places.values())
            shares.append(min(1.0, touched / max(1, elements(graph.get_numel(buffer)))))
        else:
            shares.append(1.0)
    return shares
