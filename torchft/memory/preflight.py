"""Warnings before a run starts: too little device memory, host memory or disk, and idle ranks."""

import os
import shutil
from pathlib import Path

from torchft.memory.plan import Plan
from torchft.memory.sizes import format_size
from torchft.memory.storage import disk_bytes, offloaded_bytes, snapshot_bytes

# Below this, a GPU spends more of a step on FSDP's traffic and kernel launches than on arithmetic.
_BUSY_TOKENS = 1024
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> int:
    """This machine's total memory, or its container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return total if limit == "max" else min(total, int(limit))


def preflight(plan: Plan, *, local_ranks: int, tokens_per_step: float) -> list[str]:
    warnings = [
        _device_warning(plan),
        _host_warning(plan, local_ranks),
        _disk_warning(plan, Path(plan.job.config.run.dir)),
        _idle_warning(plan, tokens_per_step),
    ]
    return [warning for warning in warnings if warning]


def _device_warning(plan: Plan) -> str | None:
    if plan.fits:
        return None
    return (
        f"each rank needs about {format_size(plan.peak_bytes)} of its {format_size(plan.device_bytes)}, "
        f"so it may run out of memory. {plan.advice}"
    )


def _host_warning(plan: Plan, local_ranks: int) -> str | None:
    job = plan.job
    training = plan.peak_bytes if job.device_type == "cpu" else offloaded_bytes(job)
    training, saving, total = local_ranks * training, local_ranks * snapshot_bytes(job), host_bytes()
    if training + saving <= total or (job.device_type == "cpu" and not plan.fits):
        return None
    mend = "Set checkpoint.background = false" if training <= total else "Use more nodes, or an adapter"
    return (
        f"this node needs {format_size(training + saving)} of host memory, {format_size(saving)} of it for "
        f"background saves, and has {format_size(total)}. {mend}"
    )


def _disk_warning(plan: Plan, run_dir: Path) -> str | None:
    # What a resumed run has written already counts toward the total.
    written = sum(file.stat().st_size for file in run_dir.glob("checkpoints/*/*"))
    needed = disk_bytes(plan.job) - written
    free = shutil.disk_usage(next(path for path in [run_dir, *run_dir.parents] if path.exists())).free
    if needed <= free:
        return None
    return (
        f"checkpoints and the export may need {format_size(needed)} in {run_dir}, where {format_size(free)} "
        "is free. Lower checkpoint.keep, or put run.dir on a larger disk"
    )


def _idle_warning(plan: Plan, tokens_per_step: float) -> str | None:
    ranks, examples = plan.job.ranks, plan.job.config.train.global_batch_size
    if examples < ranks:
        cause = f"a step's {examples} examples leave {ranks - examples} of the {ranks} ranks idle"
    elif plan.job.device_type == "cuda" and ranks > 1 and tokens_per_step < ranks * _BUSY_TOKENS:
        cause = f"a step gives each rank about {tokens_per_step / ranks:.0f} tokens, which underfills a GPU"
    else:
        return None
    return f"{cause}. Raise train.global_batch_size, or use fewer ranks"
