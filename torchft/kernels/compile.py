"""torch.compile for functions of tensors, with one graph for any number of tokens."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchft.errors import TrainingError

BACKEND: str | Callable = "inductor"
FIX = ". To train without it, set parallel.compile = false"
_INDUCTOR_SETTINGS = {
    # On a GPU this fusion depends on the token count, so it would make graphs that were never checked.
    "triton.mix_order_reduction": False,
    # SwiGLU's two gradients are then computed once, straight into the tensor that has them side by side.
    "realize_reads_threshold": 2,
}


@cache
def _compiled(function: Callable, backend: str | Callable) -> Callable:
    """Wrap a function in torch.compile, once, so that all callers share its graphs."""
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def call_compiled(function: Callable, *args: Any, varying: Iterable[Tensor | None]) -> Any:
    """Call `function(*args)` compiled. The first dimension of the tensors in `varying` is dynamic."""
    # These take seconds to import, which a run that compiles nothing should not pay.
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor.config

    for tensor in varying:
        if tensor is None:
            continue
        if len(tensor) < 2:  # dynamic shapes do not cover lengths 0 and 1
            return function(*args)
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with (
        # CSE would keep tensors that backward is meant to recompute, such as unpacked weights.
        torch._functorch.config.patch(cse=False),
        torch._inductor.config.patch(_INDUCTOR_SETTINGS),
        # All models of a process share the limit.
        torch._dynamo.config.patch(recompile_limit=64),
    ):
        try:
            return _compiled(function, BACKEND)(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            if is_out_of_memory(cause):
                raise torch.OutOfMemoryError(str(cause)) from error
            raise TrainingError(f"torch.compile failed with {summary(cause)}{FIX}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out.

    Only torch's CUDA allocator raises OutOfMemoryError. Other sources are recognized by their message.
    """
    signs = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def summary(error: BaseException) -> str:
    """Put an error on one line. A long message keeps both ends, since compilers put the cause last."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 600 else f"{text[:200]} ... {text[-400:]}"
