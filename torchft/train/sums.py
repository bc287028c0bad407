"""Adding up what an objective returns, over micro-batches and then over ranks."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor


class Sums:
    """Named fp64 totals that stay on the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._totals: dict[str, Tensor] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            if name not in self._totals:
                self._totals[name] = torch.zeros((), dtype=torch.float64, device=self._device)
            self._totals[name] += value.detach() if isinstance(value, Tensor) else value

    def by_rank(self) -> dict[str, list[float]]:
        """Every rank's totals. A collective, and the one place where the host waits for the device."""
        names = sorted(self._totals)
        mine = torch.stack([self._totals[name] for name in names])
        everyone = [mine]
        if dist.is_initialized() and dist.get_world_size() > 1:
            everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, mine)
        return dict(zip(names, torch.stack(everyone, dim=1).tolist(), strict=True))
