"""Compares the updates that a loop really makes with the steps that are counted for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steptally.adapters.patches import Patches
from steptally.adapters.torch.wrappers import hookable
from steptally.callbacks.guard import Guard

#: A GradScaler skips updates too, but not at so many equal gaps.
_EQUAL_GAPS = 3


class Updates:
    """It also runs with measuring off, since the budget asks whether a batch was trained on."""

    def __init__(self, optimizers: Sequence[Optimizer], patches: Patches, guard: Guard) -> None:
        self._guard = guard
        self._updated: set[int] = set()
        self._gaps: deque[tuple[int, int]] = deque(maxlen=_EQUAL_GAPS)
        self._batches = self._steps = 0
        self._has_warned = False
        hooked = hookable(optimizers)
        self._optimizers = len(hooked)
        for optimizer in hooked:
            hook = optimizer.register_step_post_hook(torch.compiler.disable(self._hear))
            patches.on_undo(hook.remove)

    def _hear(self, optimizer: Optimizer, *_: Any) -> None:
        self._updated.add(id(optimizer))

    def begin_batch(self) -> None:
        self._updated.clear()

    @property
    def has_updated(self) -> bool:
        """In this batch. Where no optimizer can be heard, it is taken on trust."""
        return bool(self._updated) or not self._optimizers

    def end_batch(self, ends_step: bool, step: int) -> None:
        self._batches += 1
        self._steps += ends_step
        if self._has_warned or not self._updated:
            return
        self._gaps.append((self._batches, self._steps))
        gap, skipped = self._batches, self._steps > 1
        self._batches = self._steps = 0
        if not ends_step and len(self._updated) == self._optimizers:
            self._warn(
                f"the optimizer updated in the middle of step {step}, so steps are not counted as "
                "they happen. An epoch's last batch also ends a step: update where "
                "tally.should_step is true."
            )
        elif skipped and self._gaps.count(self._gaps[-1]) == _EQUAL_GAPS:
            self._warn(
                f"the optimizer updates every {gap} batches, so steps are not counted as they "
                f"happen. Pass accumulate={gap}."
            )

    def _warn(self, text: str) -> None:
        self._has_warned = True
        self._guard.warn(text)
