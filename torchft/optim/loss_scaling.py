"""Loss scaling multiplies the loss by a large factor, so that fp16 gradients do not underflow."""

from typing import Any

_STEPS_BEFORE_GROWTH = 2000


class LossScale:
    """The loss's factor, which falls after an overflow and doubles after many steps without one.

    Overflows are seen in the global gradient norm, so all ranks agree and the gradients need no extra pass.
    """

    def __init__(self) -> None:
        self.value = 2.0**16
        self._good_steps = 0  # steps in a row that succeeded at `value`

    def update(self, worked: float | None) -> None:
        """Choose the next step's scale, given the scale at which this step's gradients were finite.

        The engine retries a step that overflows at smaller scales, so `worked` may be below `value`. It is
        None if the step was skipped because no scale worked. The scale was then hardly the cause, so it is
        only halved.
        """
        self._good_steps = self._good_steps + 1 if worked == self.value else 0
        self.value = worked or max(self.value / 2, 1.0)
        if self._good_steps == _STEPS_BEFORE_GROWTH:
            self.value *= 2
            self._good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "calm_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]
        self._good_steps = state["calm_steps"]
