"""Gives the simulated card real values. Each operator on it runs twice.

First torch's real CUDA code checks the arguments, allocates the results and launches kernels that do nothing.
Then the CPU fills those results in, through tensors that alias the device's memory. While a CUDA graph is
recorded, the second half is kept for its replays, with the addresses fixed as a real graph's are.
"""

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import library
from simulated_gpu.host_operators import compute_on_host, leaves

aten = torch.ops.aten
_CPU = torch.device("cpu")
# These compute nothing. What a collective or a resize copies, the stand-in library copies.
_WITHOUT_VALUES = {
    "record_stream",
    "resize_",
    "set_",
    "_unsafe_view",
    "is_set_to",
    "is_pinned",
    "is_same_size",
}
_NAMESPACES_WITHOUT_VALUES = {"c10d", "_c10d_functional", "inductor", "profiler"}

_recording: list[Callable[[], Any]] = []  # the computations of the graph that is being captured


def install() -> None:
    """For this thread and all later ones. Autograd's threads inherit it."""
    torch._C._push_on_torch_dispatch_stack(_Values())
    atexit.register(torch._C._pop_torch_dispatch_stack, None)
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_thread_with_values(thread: threading.Thread) -> None:
        with _pushed(_Values()):
            run_thread(thread)

    threading.Thread._bootstrap_inner = run_thread_with_values  # type: ignore[attr-defined]
    _record_graphs(torch.cuda.CUDAGraph)


def run_or_record(computation: Callable[[], Any]) -> Any:
    """Run a kernel's computation now, or at each replay if a graph is being captured."""
    return _recording.append(computation) if library.is_capturing() else computation()


def on_host(value: Any) -> Any:
    """The CPU's counterpart of an operator's argument. A tensor's has the same memory, without owning it."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, torch.device) and value.type == "cuda":
        return _CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None  # the CPU's default generator is seeded in its place
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=_CPU)
    storage = value.untyped_storage()
    if not storage.nbytes():
        raise RuntimeError("a kernel was given a tensor whose storage has been freed")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    empty = torch.empty(0, dtype=value.dtype, device=_CPU)
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())


class _Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run everything eagerly

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor comes back here as its local shard
        given = leaves([args, list(kwargs.values())])
        if not any(map(_is_on_device, given)):
            return operator(*args, **kwargs)

        kind = _kind_of(operator)
        if kind == "composite":  # in inference mode, autograd has not split it into other operators
            with _pushed(self):
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind == "without values":
            return operator(*args, **kwargs)
        if kind == "allocation":  # in deterministic mode it is filled with NaN, which nothing should read
            with library.host_computes():
                return operator(*args, **kwargs)
        if _shape_needs_values(operator, args, kwargs):
            torch.cuda.current_stream().synchronize()  # as the real operator does
            found = operator(*on_host(args), **{name: on_host(x) for name, x in kwargs.items()})
            return tuple(x.cuda() for x in found) if isinstance(found, tuple) else found.cuda()
        return _run_twice(operator, args, kwargs, given)


def _run_twice(operator: Any, args: tuple, kwargs: dict[str, Any], given: list[Any]) -> Any:
    seed = _seed_for(operator, given)
    with library.host_computes():
        real = operator(*args, **kwargs)
    # Only now, since the operator may have resized an `out`.
    args, kwargs = on_host(args), {name: on_host(x) for name, x in kwargs.items()}
    results = on_host(leaves([real]))

    def computation() -> Any:
        with nullcontext() if seed is None else _seeded(seed):
            return compute_on_host(operator, args, kwargs, results)

    found = run_or_record(computation)
    return found if isinstance(real, bool | int | float) else real


def _is_on_device(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cuda
    return isinstance(value, torch.device) and value.type == "cuda"


@cache
def _kind_of(operator: Any) -> Literal["composite", "without values", "allocation", "kernel"]:
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in _NAMESPACES_WITHOUT_VALUES:
        return "without values"
    name, has_kernel = operator.overloadpacket.__name__, torch._C._dispatch_has_kernel_for_dispatch_key
    if operator.namespace == "prim":
        return "without values"
    if has_kernel(operator.name(), "CompositeImplicitAutograd") and not has_kernel(operator.name(), "CUDA"):
        return "composite"
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _WITHOUT_VALUES:
        return "without values"
    return "allocation" if "empty" in name else "kernel"


def _shape_needs_values(operator: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    if operator.overloadpacket is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None


def _seed_for(operator: Any, given: list[Any]) -> int | None:
    """For a random operator, a seed that follows from its CUDA generator's state, as real draws do."""
    if torch.Tag.nondeterministic_seeded not in operator.tags or library.is_capturing():
        return None
    generator = next((x for x in given if isinstance(x, torch.Generator)), None)
    if generator is None:
        torch.cuda.init()
        generator = torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        return None  # the real operator is about to refuse it
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


@contextmanager
def _pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """As `with mode`, which also sets flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _record_graphs(graph_class: Any) -> None:
    capture_end, replay = graph_class.capture_end, graph_class.replay

    def capture_end_with_values(graph: Any) -> None:
        graph.computations = _recording.copy()
        _recording.clear()
        capture_end(graph)

    def replay_with_values(graph: Any) -> None:
        replay(graph)
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for computation in graph.computations:
                computation()

    graph_class.capture_end, graph_class.replay = capture_end_with_values, replay_with_values
