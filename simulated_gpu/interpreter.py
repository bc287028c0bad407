"""Runs the Triton kernels that Inductor writes through Triton's interpreter, on the device's memory.

The interpreter lacks some of what those kernels use, and is slow at the rest. This file makes up for both.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from simulated_gpu import values

_MOST_ELEMENTS = 2**17  # in a block. Each program costs a millisecond of Python, so few large ones are best
_MOST_UNMASKED = 4096  # Inductor leaves a mask out where it knows that any block up to this size divides
# NumPy has no such dtypes, so the interpreter holds their bits: the dtype in torch, and that of the bits.
_NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "tanh",
        "floor",
        "ceil",
        "trunc",
        "fmod",
    )
} | {
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: torch.from_numpy(np.array(x)).erf().numpy(),
    "nearbyint": np.rint,
    "mul_rn": np.multiply,
    "fma": lambda a, b, c: np.float64(a) * b + c,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "signbit": np.signbit,
}


def install(heuristics: Any) -> None:
    """`heuristics` is the module torch._inductor.runtime.triton_heuristics."""
    heuristics.CachingAutotuner.run = _run
    heuristics.CachingAutotuner.precompile = lambda *_, **__: None  # runs without values compile the kernels
    for name, function in _LIBDEVICE.items():
        setattr(heuristics.triton_helpers.libdevice, name, _elementwise(function))

    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    # The device's memory is the host's, so nothing need be copied there and back.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # This check only acts in debug mode, but is worked out for every integer operation.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _patch_language_once()


def _run(kernel: Any, *arguments: Any, stream: Any, **options: Any) -> None:
    config = _with_large_blocks(kernel, arguments)
    arguments, grid = kernel._interpret_args_grid(arguments, config)
    with torch._C._DisableTorchDispatch():
        on_host = values.on_host(arguments)

    def computation() -> None:
        with torch._C._DisableTorchDispatch(), np.errstate(all="ignore"):
            kernel.fn[grid](*on_host, **options, **config.kwargs)

    values.run_or_record(computation)


def _with_large_blocks(kernel: Any, arguments: tuple) -> triton.Config:
    """A kernel is right for any block sizes that are powers of two."""
    blocks = dict(kernel.configs[0].kwargs)
    sizes = dict(zip(kernel.triton_meta["signature"], arguments, strict=False))
    if "XBLOCK" not in blocks or not blocks.keys() <= {"XBLOCK", "R0_BLOCK"} or "xnumel" not in sizes:
        return kernel.configs[0]
    reduced = triton.next_power_of_2(sizes.get("r0_numel", 1))
    if "R0_BLOCK" in blocks:
        blocks["R0_BLOCK"] = reduced = min(reduced, _MOST_UNMASKED)
    else:  # the kernel fixes its own, from the size that it was compiled for
        reduced = max(reduced, kernel.size_hints.get("r0_", 1))
    rows = min(triton.next_power_of_2(sizes["xnumel"]), max(1, _MOST_ELEMENTS // reduced))
    if rows > _MOST_UNMASKED and not _masks_rows(kernel.fn.fn):
        rows = max(_MOST_UNMASKED, math.gcd(rows, sizes["xnumel"]))
    return triton.Config(blocks | {"XBLOCK": max(1, rows)})


@cache
def _masks_rows(function: Callable) -> bool:
    return "xmask = xindex < xnumel" in inspect.getsource(function)


def _patch_language_once() -> None:
    """The interpreter patches all of triton.language at each call of a function, which takes milliseconds."""
    patch_language = interpreter._patch_lang
    patched: set[str] = set()  # the languages' modules, and those whose functions have been called

    def patch_for_good(function: Any) -> Any:
        if function.__module__ not in patched:
            names = function.__globals__.values()
            languages = {module.__name__ for module in (tl, tl.core) if any(x is module for x in names)}
            if not languages <= patched:
                patch_language(function)
                tl.tensor.__index__ = lambda self: self.handle.data.item()  # its own fails from NumPy 2.4 on
            patched.update(languages, [function.__module__])
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_for_good


def _cast(builder: Any, source: Any, dtype: Any, *_: Any) -> Any:
    """To and from bf16 and float8, the interpreter's own casts truncate. A GPU rounds to nearest even."""
    before, after, data = source.dtype.scalar, dtype.scalar, source.data
    if before in _NARROW:
        data = torch.from_numpy(data.copy()).view(_NARROW[before][0]).float().numpy()
    if after not in _NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(after)), after)
    narrow, bits = _NARROW[after]
    wide = torch.from_numpy(data.astype(np.float32))
    if narrow.itemsize == 1:  # float8 saturates
        wide.clamp_(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return interpreter.TensorHandle(wide.to(narrow).view(bits).numpy(), after)


def _reduce_by_halves(reduction: Any, operands: tuple) -> list[Any]:
    """A reduction with a function of the kernel's own. The interpreter would call it for each element."""
    operands, axis = reduction.unravel(operands, reduction.axis)
    while operands[0].handle.data.shape[axis] > 1:
        halves = [
            [reduction.to_tensor(half, x.dtype) for half in np.split(x.handle.data, 2, axis)]
            for x in operands
        ]
        combined = reduction.combine_fn(*(first for first, _ in halves), *(second for _, second in halves))
        operands = tuple(combined) if isinstance(combined, tuple | tl.tuple) else (combined,)
    if reduction.keep_dims:
        return list(operands)
    return [reduction.to_tensor(x.handle.data.squeeze(axis), x.dtype) for x in operands]


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of libdevice's functions, from NumPy's."""

    def call(*operands: Any, **_: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(x) for x in operands]
        data = function(*(x.handle.data for x in tensors))
        dtype = tl.int1 if data.dtype == np.bool_ else tensors[0].dtype
        handle = interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
        is_block = any(x.type.is_block() for x in tensors)
        return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)

    return call
