"""The gradient norm of a loop that unscales and clips by itself, between backward and update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steptally.adapters.patches import Patches
from steptally.adapters.torch.backend import TorchProbe, gradient_norm
from steptally.adapters.torch.timing.backward import wrap_shared


class Norms:
    """A norm is taken after backward, and kept once its optimizer updates."""

    def __init__(
        self, probe: TorchProbe, optimizers: Callable[[], Sequence[Optimizer]], patches: Patches
    ) -> None:
        self._probe = probe
        self._optimizers = optimizers
        self._taken: dict[int, torch.Tensor | None] = {}
        self._scaler: Any = None
        self.has_kept = False
        # Nothing else leads from an optimizer to the scaler that steps it.
        patches.on_undo(wrap_shared(torch.amp.GradScaler, "step", self._scaled_step))

    def _scaled_step(
        self, original: Callable[..., Any], /, scaler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._scaler = scaler
        try:
            return original(scaler, *args, **kwargs)
        finally:
            self._scaler = None

    def take(self) -> None:
        self._taken = {id(optimizer): gradient_norm(optimizer) for optimizer in self._optimizers()}

    def forget(self) -> None:
        self._taken = {}

    def keep(self, optimizer: Optimizer) -> None:
        if (norm := self._taken.pop(id(optimizer), None)) is not None:
            self.has_kept = True
            self._probe.keep_norm(optimizer, norm, self._scaler)
