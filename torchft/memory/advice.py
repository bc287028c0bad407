"""The cheapest overrides that bring a job under a memory limit."""

from dataclasses import replace
from itertools import product
from typing import Any

from torchft.errors import ConfigError
from torchft.memory.choice import FITS, fastest_layout
from torchft.memory.estimate import peak_usage
from torchft.memory.job import Job, Layout
from torchft.precision import resolve_policy

Overrides = dict[str, Any]

_OPEN_LAYOUT = {
    "train.micro_batch_tokens": None,
    "parallel.recompute": None,
    "parallel.reshard_after_forward": None,
}


def cheapest_overrides(job: Job, layout: Layout, device_bytes: float) -> Overrides | None:
    """None where nothing fits. `layout` is the one in use: overrides that repeat it are left out."""
    choices = product(*([(0, {}), *remedy] for remedy in _remedies(job)))
    for choice in sorted(choices, key=lambda choice: sum(cost for cost, _ in choice)):
        overrides = {key: value for _, part in choice for key, value in part.items()}
        try:
            changed = _changed(job, overrides)
        except ConfigError:  # such as NF4 without an adapter
            continue
        chosen = fastest_layout(changed, device_bytes)
        if peak_usage(changed, chosen).total <= FITS * device_bytes:
            return overrides | _layout_overrides(job, layout, chosen, with_others=bool(overrides))
    return None


def as_flags(overrides: Overrides) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in overrides.items())


def _remedies(job: Job) -> list[list[tuple[int, Overrides]]]:
    """Groups of alternatives with their costs. Speed is given up first, then precision, then the task."""
    config, policy = job.config, job.policy
    remedies: list[list[tuple[int, Overrides]]] = []
    if config.parallel.replicate > 1:
        remedies.append([(1, {"parallel.replicate": 1})])
    if job.device_type == "cuda" and not config.parallel.cpu_offload:
        remedies.append([(4, {"parallel.cpu_offload": True})])
    narrower = {"fp32": [(2, "bf16-mixed"), (3, "bf16-pure")], "bf16-mixed": [(3, "bf16-pure")]}
    remedies.append([(cost, {"precision.policy": name}) for cost, name in narrower.get(policy.name, [])])
    if config.adapter is None:
        lora = {"adapter.rank": 16}
        remedies.append([(16, lora), (24, lora | {"model.quantize": "nf4"})])
    elif config.model.quantize is None:
        remedies.append([(8, {"model.quantize": "nf4"})])
    lengths = [job.longest >> halvings for halvings in range(1, 9) if job.longest >> halvings >= 256]
    remedies.append([(32 + 8 * n, {"data.max_seq_len": length}) for n, length in enumerate(lengths)])
    return remedies


def _changed(job: Job, overrides: Overrides) -> Job:
    config = job.config.replace(_OPEN_LAYOUT | {"precision.policy": job.policy.name} | overrides)
    policy = resolve_policy(config.precision, job.device_type)
    return replace(job, config=config, policy=policy, longest=min(job.longest, config.data.max_seq_len))


def _layout_overrides(job: Job, old: Layout, new: Layout, with_others: bool) -> Overrides:
    """After other overrides, a setting that the config leaves open is chosen anew and needs none."""
    overrides = {}
    for key in _OPEN_LAYOUT:
        section, name = key.split(".")
        is_open = getattr(getattr(job.config, section), name) in (None, "auto")
        if getattr(old, name) != getattr(new, name) and not (with_others and is_open):
            overrides[key] = getattr(new, name)
    return overrides
