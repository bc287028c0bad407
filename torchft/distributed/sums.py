"""This module adds up a step's totals on the device, so that the host has to read them only once."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from torchft.distributed.ranks import Ranks


class Sums:
    """These are named fp64 totals, which stay on the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._totals: dict[str, Tensor] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        """Add each of the scalar `values` to the total of its name, which starts at zero."""
        for name, value in values.items():
            if name not in self._totals:
                self._totals[name] = torch.zeros((), dtype=torch.float64, device=self._device)
            self._totals[name] += value.detach() if isinstance(value, Tensor) else value

    def gather(self, ranks: Ranks) -> dict[str, Tensor]:
        """Collect every rank's totals on the device, each as [ranks]. This is a collective."""
        if not ranks.all_equal(*sorted(self._totals)):  # a sum that a rank never added to is zero there
            self.add({name: 0.0 for names in ranks.all_gather(list(self._totals)) for name in names})
        names = sorted(self._totals)
        mine = torch.stack([self._totals[name] for name in names])
        everyone = [mine]
        if ranks.size > 1:
            everyone = [torch.empty_like(mine) for _ in range(ranks.size)]
            dist.all_gather(everyone, mine)
        return dict(zip(names, torch.stack(everyone, dim=1), strict=True))

    def by_rank(self, ranks: Ranks) -> dict[str, list[float]]:
        """Read every rank's totals. This is a collective, and the host waits for the device."""
        return read_later(self.gather(ranks))()


def read_later(vectors: Mapping[str, Tensor]) -> Callable[[], dict[str, list[float]]]:
    """Start one copy of these vectors to the host, and return the function that waits for their values.

    That function waits for the copy alone, and not for work that was queued on the device after it.
    """
    on_device = torch.cat(list(vectors.values()))
    on_host = on_device.to("cpu", non_blocking=True)  # from a GPU, torch pins it
    copied = torch.cuda.current_stream(on_device.device).record_event() if on_device.is_cuda else None

    def read() -> dict[str, list[float]]:
        """Wait for the copy to the host, and return each vector's values by its name."""
        if copied is not None:
            copied.synchronize()
        parts = on_host.split([len(vector) for vector in vectors.values()])
        return {name: part.tolist() for name, part in zip(vectors, parts, strict=True)}

    return read
