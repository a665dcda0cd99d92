"""Follows the loss, from values that are on the host already."""

import math
import sys
from time import monotonic
from typing import Any

from stallguard.model.loss import BadLoss

_STRIDE, _QUICK_STRIDE = 16, 128
_QUICK_STEP_SECONDS = 0.001  # such steps would notice the reading


def host_number(value: Any) -> float | None:
    """None for all whose reading could wait for a device, which includes JAX's arrays on the CPU."""
    if isinstance(value, float | int):
        return float(value)
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and type(value) is torch.Tensor:  # a subclass may run a collective, or hold no data
        return float(value.item()) if _is_real_scalar_on_cpu(torch, value) else None
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and value.size == 1 and value.dtype.kind == "f":
        return float(value.item())
    return None


def _is_real_scalar_on_cpu(torch: Any, tensor: Any) -> bool:
    is_real_scalar = tensor.is_cpu and tensor.numel() == 1 and tensor.is_floating_point()
    return bool(is_real_scalar and tensor.layout is torch.strided)


class LossWatch:
    """A hook that could look at every step does so at every `stride`th. After a bad value that is every step, so that
    no finite one is missed."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.is_given = False  # the script hands its loss over, so it need not be looked for
        self._last_finite: tuple[int, float] | None = None
        self._finite_at = 0.0
        self.clear()

    def clear(self) -> None:
        self.bad: BadLoss | None = None
        self.stride = _STRIDE

    def note(self, value: float, step: int, source: str, *, steps: int = 1) -> None:
        """`steps`: how many, ending with this one, are known to have been as bad."""
        if math.isfinite(value):
            self._note_finite(value, step)
            return
        first, seen = (self.bad.first_step, self.bad.steps_seen) if self.bad else (step - steps + 1, 0)
        self.bad = BadLoss(first, step, seen + steps, math.isnan(value), source, self._last_finite)
        self.stride = 1

    def _note_finite(self, value: float, step: int) -> None:
        steps, now = step - self._last_finite[0] if self._last_finite else 0, monotonic()
        self.clear()
        if now - self._finite_at < steps * _QUICK_STEP_SECONDS:
            self.stride = _QUICK_STRIDE
        self._last_finite, self._finite_at = (step, value), now
