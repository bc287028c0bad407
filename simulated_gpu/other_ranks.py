"""Makes a lone process rank 0 of a larger job, whose other ranks do not run.

CUDA tensors go through torch's real NCCL process group, with its streams and its lazily made communicators,
down to the stand-in library. gloo would wait for the others, so torch's fake backend takes its place. In
that one, every rank gives to an all-gather what rank 0 gives.
"""

from functools import wraps
from typing import Any

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (importing it registers the backend)
from torch.distributed import distributed_c10d


def install(ranks: int) -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group

    @wraps(init_process_group)
    def init_as_rank_0(backend: str = "cpu:gloo,cuda:nccl", *_: Any, **options: Any) -> None:
        options |= {"init_method": None, "store": dist.HashStore(), "rank": 0, "world_size": ranks}
        init_process_group(_without_gloo(backend), **options)

    @wraps(new_group)
    def new_group_without_gloo(
        ranks: Any = None, timeout: Any = None, backend: Any = None, **options: Any
    ) -> Any:
        return new_group(ranks, timeout, backend and _without_gloo(backend), **options)

    for module in dist, distributed_c10d:
        module.init_process_group = init_as_rank_0  # type: ignore[attr-defined]
        module.new_group = new_group_without_gloo  # type: ignore[attr-defined]


def _without_gloo(backend: str) -> str:
    return backend.replace("gloo", "fake")
