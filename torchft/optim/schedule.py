"""The learning rate schedule is a function of the step and the config alone, so it has no state to save."""

import math

from torchft.config import ScheduleConfig


def lr_factor(config: ScheduleConfig, step: int, total_steps: int) -> float:
    """Return the fraction of the peak learning rate that `step` (counted from 1) uses.

    The rate rises linearly during the warmup. It then stays at the peak ("constant"), falls along a line or a
    cosine, or stays and falls along a line only in the last steps ("wsd": warmup, stable, decay). The
    fraction is never zero, which would waste a step.
    """
    warmup = config.warmup_steps
    if warmup is None:
        warmup = _steps(config.warmup_fraction, total_steps)
    if step <= warmup:
        return step / warmup
    decay_after = warmup
    if config.kind == "wsd":
        decay_after = max(warmup, total_steps - _steps(config.decay_fraction, total_steps))
    if config.kind == "constant" or step <= decay_after:
        return 1.0
    progress = (step - 1 - decay_after) / (total_steps - decay_after)  # from 0, and always below 1
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.kind == "cosine" else 1 - progress
    return config.min_lr_fraction + (1 - config.min_lr_fraction) * remaining


def _steps(fraction: float, total_steps: int) -> int:
    """Return `fraction` of `total_steps` as a number of steps, rounded up."""
    # Without the rounding, 0.07 of 100 steps would be 8.
    return math.ceil(round(fraction * total_steps, 6))
