"""What a run reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepMetrics:
    """One optimizer step, over all ranks."""

    step: int  # from 1
    epoch: int  # from 1
    loss: float
    grad_norm: float  # before clipping
    lr: float
    examples: int
    tokens: int  # the examples' own, before sharing
    supervised_tokens: int
    computed_tokens: int  # after sharing
    tokens_per_s: float
    peak_memory_bytes: int
    skipped: bool = False  # the loss or gradient was not finite, so the weights were left alone
    mfu: float | None = None  # where the device's peak rate is known
    loss_scale: float | None = None
    extra: dict[str, float] = field(default_factory=dict)  # the objective's own, such as reward_margin


@dataclass(frozen=True)
class EvalMetrics:
    """One evaluation, after `step` steps."""

    step: int
    eval_loss: float | None  # None where there are prompts but no held-out data
    extra: dict[str, float] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)  # the reply to each of eval.prompts
