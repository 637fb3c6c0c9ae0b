"""Compares the updates that a loop really makes with the steps that are counted for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from steptally.adapters.patches import Patches
from steptally.adapters.torch.libraries import stepped_by
from steptally.adapters.torch.timing.backward import wrap_shared
from steptally.callbacks.guard import Guard

#: Steps with no update are worth a warning from so many, and from this share. A loop may skip a
#: bad batch now and then.
_MANY_MISSED, _LARGE_SHARE = 3, 0.1


class Updates:
    """It also runs with measuring off, since the budget asks whether a batch was trained on."""

    def __init__(
        self, optimizers: int, patches: Patches, guard: Guard, is_training: Callable[[], bool]
    ) -> None:
        self._is_training = is_training
        self._guard = guard
        self._optimizers = optimizers
        self._updated: set[int] = set()
        self._steps = self._missed = self._gap = self._longest_gap = 0
        self._has_warned = False
        hook = register_optimizer_step_post_hook(torch.compiler.disable(self._hear))
        patches.on_undo(hook.remove)
        self._hear_scaled = torch.compiler.disable(self._hear)
        patches.on_undo(wrap_shared(torch.amp.GradScaler, "step", self._scaled_step))

    def _hear(self, optimizer: Any, *_: Any) -> None:
        if self._is_training():
            self._updated.add(id(stepped_by(optimizer)))

    def _scaled_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An update that the scaler skips is still a step."""
        result = original(*args, **kwargs)
        self._hear_scaled(args[1] if len(args) > 1 else kwargs.get("optimizer"))
        return result

    def begin_batch(self) -> None:
        self._updated.clear()

    @property
    def has_updated(self) -> bool:
        """In this batch. Where the loop's updates cannot be heard, it is taken on trust."""
        return bool(self._updated) or not self._optimizers or 0 < self._steps == self._missed

    def end_batch(self, ends_step: bool, step: int) -> None:
        self._steps += ends_step
        self._gap += 1
        if self._updated:
            self._longest_gap, self._gap = max(self._longest_gap, self._gap), 0
        else:
            self._missed += ends_step
        if self._has_warned or not (self._longest_gap and self._optimizers):
            return
        if not ends_step and len(self._updated) >= self._optimizers:
            self._warn(
                f"the optimizer updated in the middle of step {step}, so steps are not counted as "
                "they happen. An epoch's last batch also ends a step: update where "
                "tally.should_step is true."
            )
        elif self._missed >= max(_MANY_MISSED, _LARGE_SHARE * self._steps):
            self._warn(
                f"{self._missed} of {self._steps} steps had no update, and count all the same. If "
                f"the loop accumulates, pass accumulate={self._longest_gap} and update where "
                "tally.should_step is true. If it evaluates, do that inside tally.pause."
            )

    def _warn(self, text: str) -> None:
        self._has_warned = True
        self._guard.warn(text)

    def close(self) -> None:
        if self._missed and self._longest_gap and self._optimizers:
            self._guard.note(f"{self._missed:,} of {self._steps:,} steps had no update.")
