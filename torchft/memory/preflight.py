"""What is checked before any weights are downloaded: device memory, host memory, disk, and idle ranks."""

import shutil
from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from torchft.distributed.device import host_bytes
from torchft.errors import ConfigError, UserError
from torchft.memory.planner import Plan

# Below this, a GPU spends more of a step on FSDP's traffic and kernel launches than on arithmetic.
_BUSY_TOKENS = 1024
_PREFIX_WORTH_SHARING = 128
_HOPELESS = 1.1  # times a GPU's memory. Up to that, the plan's error or a run's easier steps may let it fit

# A smaller size lacks its unit: "80" is 80 bytes to pydantic.
_MemorySize = Annotated[ByteSize, Field(ge=10**6)]


def preflight(plan: Plan, *, local_ranks: int, tokens_per_step: float) -> list[str]:
    """Refuse a plan that is far over a GPU's memory, and return the warnings about any other."""
    job = plan.job
    if job.device_type == "cuda" and plan.peak_bytes > _HOPELESS * job.device_bytes:
        raise ConfigError(
            f"this run needs about {format_size(plan.peak_bytes)} on each GPU, which has "
            f"{format_size(job.device_bytes)}. {plan.advice}"
        )
    warnings = [
        _device_warning(plan),
        _host_warning(plan, local_ranks),
        _disk_warning(plan, Path(plan.job.config.run.dir)),
        _idle_warning(plan, tokens_per_step),
        _prefix_warning(plan),
    ]
    return [warning for warning in warnings if warning]


def _device_warning(plan: Plan) -> str | None:
    """Warn if the plan's peak leaves the device too little room."""
    if plan.fits:
        return None
    return (
        f"each rank needs about {format_size(plan.peak_bytes)} of its {format_size(plan.job.device_bytes)}, "
        f"so it may run out of memory. {plan.advice}"
    )


def _host_warning(plan: Plan, local_ranks: int) -> str | None:
    """Warn if this node's ranks together need more host memory than the node has."""
    job = plan.job
    on_cpu = job.device_type == "cpu"
    if on_cpu and not plan.fits:  # the device is the host, and has its warning already
        return None
    training = local_ranks * (plan.peak_bytes if on_cpu else plan.host_bytes)
    saving = local_ranks * job.snapshot_bytes
    total = host_bytes()
    if training + saving <= total:
        return None
    if training <= total:
        fix = "Set checkpoint.background = false"
    elif plan.offload_activations:
        fix = "Use more nodes, or a lower data.max_seq_len"
    else:
        fix = "Use more nodes, or an adapter"
    return (
        f"this node needs {format_size(training + saving)} of host memory, {format_size(saving)} of it for "
        f"background saves, and has {format_size(total)}. {fix}"
    )


def _disk_warning(plan: Plan, run_dir: Path) -> str | None:
    """Warn if the run's checkpoints and export may fill the disk that `run_dir` is on."""
    # What a resumed run has written already counts toward the total.
    written = sum(file.stat().st_size for file in run_dir.glob("checkpoints/*/*"))
    needed = plan.job.disk_bytes - written
    free = shutil.disk_usage(next(path for path in [run_dir, *run_dir.parents] if path.exists())).free
    if needed <= free:
        return None
    return (
        f"checkpoints and the export may need {format_size(needed)} in {run_dir}, where {format_size(free)} "
        "is free. Lower checkpoint.keep, or put run.dir on a larger disk"
    )


def _idle_warning(plan: Plan, tokens_per_step: float) -> str | None:
    """Warn if a step is too small to keep all the ranks busy."""
    ranks = plan.job.ranks
    examples = plan.job.examples_a_step
    idle = ranks - examples * plan.job.mesh.context
    if idle > 0:
        cause = f"a step's {examples} examples leave {idle} of the {ranks} ranks idle"
    elif plan.job.device_type == "cuda" and ranks > 1 and tokens_per_step < ranks * _BUSY_TOKENS:
        cause = f"a step gives each rank about {tokens_per_step / ranks:.0f} tokens, which underfills a GPU"
    else:
        return None
    return f"{cause}. Raise train.global_batch_size, or use fewer ranks"


def _prefix_warning(plan: Plan) -> str | None:
    """Warn if the examples have a long common prefix, and micro-batches too small to share it."""
    job = plan.job
    common = job.shared_prefix
    own = job.own_tokens
    budget = plan.micro_batch_tokens * job.mesh.context
    holds_two_examples = budget >= common + 2 * own
    if common < max(_PREFIX_WORTH_SHARING, own) or holds_two_examples:
        return None
    return (
        f"the examples have {common} tokens in common and about {own} of their own, so a micro-batch of "
        f"{budget} tokens holds too few to share them. A larger train.micro_batch_tokens would be faster"
    )


def format_size(size: float) -> str:
    """Write a number of bytes in binary units, such as "1.5 GiB"."""
    return ByteSize(size).human_readable(separator=" ")


def parse_size(text: str) -> int:
    """Read a size such as "80GiB" or "24 GB" as a number of bytes."""
    try:
        return TypeAdapter(_MemorySize).validate_python(text)
    except (ValidationError, OverflowError):
        raise UserError(
            f"{text!r} is not a size: give a positive number and a unit, such as 80GiB or 24GB"
        ) from None
