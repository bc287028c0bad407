"""This process's place in the job: its device, its process groups and the mesh."""

import os
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from torchft.config import ParallelConfig
from torchft.errors import ConfigError
from torchft.parallel.device import claim_device
from torchft.parallel.group import default_group
from torchft.parallel.layout import check_layout
from torchft.parallel.pulse import pulse
from torchft.ranks import Ranks

# A network file system may take a moment to show another node's new file.
_SHARED_FILE_SECONDS = 5


class World:
    """Joins the caller's process group, or makes one. Making a World is a collective, as are its checks."""

    def __init__(self, config: ParallelConfig) -> None:
        self.timeout = timedelta(seconds=config.timeout_seconds)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.device = claim_device()
        # Offloaded tensors are on the CPU, where NCCL cannot reduce them.
        self._backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        self._made = ExitStack()
        with self._made:
            self._made.enter_context(default_group(self._backend, self.timeout))
            if dist.get_backend() == "fake":
                self._backend = "fake"
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.ranks = Ranks(self.timeout, alone=self._backend == "fake")
            self._made.callback(self.ranks.close)
            # Ranks that disagreed on the layout would wait for each other in different groups.
            self.check_same({"parallel.replicate": config.replicate, "device type": self.device.type})
            check_layout(self.size, config.replicate)
            self.mesh = self._build_mesh(config.replicate)
            # DTensor's cache would give a later, equal mesh's tensors this one's destroyed groups.
            self._made.callback(_clear_sharding_prop_cache)
            self.shard_group = self.mesh.get_group("shard")
            self.shard_rank = self.mesh.get_local_rank("shard")
            self._made = self._made.pop_all()

    def close(self) -> None:
        """Destroy the groups that were made here, and leave the caller's."""
        self._made.close()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """`ranks.together()` for slow work: a healthy rank may take any time, a silent one may not.

        The block must not use `self.ranks`, nor hold another `preparing()`.
        """
        failure = None
        with pulse(self.ranks) if self.ranks.size > 1 else nullcontext():
            try:
                yield
            except Exception as error:
                failure = error
        with self.ranks.together():
            if failure is not None:
                raise failure

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Fail on all ranks, naming the keys, unless every rank has the same facts."""
        everyone = self.ranks.gather(dict(facts))
        lines = []
        for key in dict.fromkeys(key for theirs in everyone for key in theirs):
            values = [theirs.get(key) for theirs in everyone]
            if others := [rank for rank, value in enumerate(values) if value != values[0]]:
                lines.append(f"  {key}: {values[0]!r} on rank 0, {values[others[0]]!r} on rank {others[0]}")
        if lines:
            heading = "the ranks differ. Give every node the same config, data and model:"
            raise ConfigError("\n".join([heading, *lines]))

    def check_shared(self, folder: Path) -> None:
        """Fail on all ranks unless each sees a file that rank 0 writes in `folder`."""
        if self.ranks.size == 1:
            return
        probe = folder / self.ranks.first(f".probe-{uuid.uuid4().hex}")
        with self.ranks.together():
            if self.rank == 0:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    probe.touch()
                except OSError as error:
                    raise ConfigError(f"cannot write in {folder}: {error.strerror}. Change run.dir") from None
        try:
            with self.preparing():
                seen = _appears(probe)
            hosts = self.ranks.gather(None if seen else socket.gethostname())
        finally:
            if self.rank == 0:
                probe.unlink()
        if blind := [rank for rank, host in enumerate(hosts) if host]:
            raise ConfigError(
                f"rank {blind[0]} (on {hosts[blind[0]]}) does not see what rank 0 writes in {folder}. "
                "Put run.dir on a file system that all nodes share"
            )

    def _build_mesh(self, replicate: int) -> DeviceMesh:
        """Neighbouring ranks share a copy of the model, so that its traffic stays within a node if it can.

        Everything else finds the dimensions by name, which leaves room for more of them after "shard".
        """
        grid = torch.arange(self.size).view(replicate, -1)
        shard = self._own_group(grid)
        if replicate == 1:
            return DeviceMesh.from_group(shard, self.device.type, mesh_dim_names=("shard",))
        groups = [self._own_group(grid.T), shard]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def _own_group(self, rows: torch.Tensor) -> dist.ProcessGroup:
        """This rank's row as a group. Those of init_device_mesh would ignore the timeout."""
        group, _ = dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout, self._backend)
        self._made.callback(dist.destroy_process_group, group)
        return group


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _SHARED_FILE_SECONDS
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return file.exists()
