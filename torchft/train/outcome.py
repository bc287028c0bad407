"""Telling a run that has failed from one that has only had a bad step."""

import logging
import math

from torchft.engine.engine import Engine
from torchft.errors import TrainingError
from torchft.train.progress import Progress

logger = logging.getLogger(__name__)

_IF_DIVERGED = "Lower optimizer.lr, or use a wider precision.policy."
_STEPS_TO_FIND_A_SIGNAL = 10  # a shorter run without one may be a trial, or unlucky


def report_skipped_step(progress: Progress, most_in_a_row: int) -> None:
    """Warn that the newest step was skipped, and fail the run if `most_in_a_row` have been."""
    logger.warning(
        "step %d skipped: its loss or gradient is not finite (%d skipped so far)",
        progress.step,
        progress.skipped_steps,
    )
    if progress.diverged_in_a_row >= most_in_a_row:
        raise TrainingError(
            f"the loss or gradient was not finite in {progress.diverged_in_a_row} steps in a row, "
            f"up to step {progress.step}. None of them changed the weights. {_IF_DIVERGED}"
        )


def failure_at_end(progress: Progress, engine: Engine, advice_without_signal: str) -> TrainingError | None:
    """Return the error for a run that has reached its end with nothing usable, or None. A collective."""
    advice = _IF_DIVERGED
    useless_steps = progress.skipped_steps + progress.steps_without_signal
    if 0 < progress.step == progress.skipped_steps:
        fault = "every step was skipped"
    elif progress.step >= _STEPS_TO_FIND_A_SIGNAL and progress.step == useless_steps:
        fault = f"none of its {progress.step} steps had anything to learn from"
        advice = advice_without_signal
    elif progress.diverged_in_a_row:
        fault = "the loss or gradient of its last step is not finite"
    elif not math.isfinite(progress.fresh_eval_loss or 0):
        fault = "its last evaluation loss is not finite"
    elif engine.ranks.any(not engine.weights_are_finite())[0]:
        fault = "its weights are not finite"
    else:
        return None
    return TrainingError(f"the run has failed, and is not exported: {fault}. {advice}")
