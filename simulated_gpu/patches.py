"""Applies the simulation's changes to torch, each as its module is imported."""

import atexit
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from simulated_gpu import other_replies, other_shards, triton_shares

Patch = Callable[[Any], None]

_RANKS = int(os.environ["SIMULATED_GPU_RANKS"])
_VALUES = os.environ["SIMULATED_GPU_VALUES"] == "1"


def apply_on_import() -> None:
    """A process that never imports torch, such as pip, pays nothing."""
    patches = {
        "torch": _patch_torch,
        "torch._inductor.config": _patch_inductor,
        "torch._inductor.codegen.triton": triton_shares.install,
    }
    if _VALUES:
        patches["torch._inductor.runtime.triton_heuristics"] = _patch_triton_kernels
    if _RANKS > 1:
        patches["torch.distributed.checkpoint"] = other_shards.save_alone
        patches["torchft.checkpoint.writer"] = other_shards.repeat_in_index
        patches["torchft.generation.generator"] = other_replies.generate_alone
        patches["torchft.generation.scoring"] = other_replies.score_alone
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    """An import hook that calls a function on a module, once the module has run."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self._patches = patches
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._patches or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                self._patches[name](module)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


def _patch_torch(torch: Any) -> None:
    from simulated_gpu import cudnn, report, routing

    cudnn.install()
    if _VALUES:
        from simulated_gpu import values

        values.install()
    else:
        routing.install()
    if _RANKS > 1:
        from simulated_gpu import other_ranks

        other_ranks.install(_RANKS)
    if file := os.environ["SIMULATED_GPU_REPORT"]:
        atexit.register(report.append_to, file)


def _patch_triton_kernels(heuristics: Any) -> None:
    from simulated_gpu import interpreter

    interpreter.install(heuristics)


def _patch_inductor(config: Any) -> None:
    # Folding computes constants on the device while it compiles, and would bake made-up values in.
    config.joint_graph_constant_folding = False
    # Nothing can be timed, so compiling several forms of a kernel to choose among would be wasted.
    config.triton.autotune_pointwise = False
    config.dynamic_scale_rblock = False
    config.shape_padding = False  # which times a matmul with and without padding
