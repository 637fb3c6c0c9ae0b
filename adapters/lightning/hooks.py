"""Tells the recorder which phase, or which pause, a Trainer is in.

Hooks would not do: other callbacks run between them and the work, and none follows a fetch, an
update or a checkpoint. So the methods that do the work are wrapped for the length of the fit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from steptally import names
from steptally.adapters.lightning import private
from steptally.adapters.patches import Patches
from steptally.adapters.torch.timing.backward import WaitMark
from steptally.callbacks.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def watch_pauses(trainer: Trainer, patches: Patches, recorder: Recorder) -> None:
    inside: set[str] = set()

    def paused(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in inside:  # one save passes through several of the methods below
            return original(*args, **kwargs)
        inside.add(name)
        try:
            with recorder.pause(name):
                return original(*args, **kwargs)
        finally:
            inside.discard(name)

    private.wrap(trainer, patches, "validation", partial(paused, names.VALIDATION))
    patches.wrap(trainer, "save_checkpoint", partial(paused, names.CHECKPOINT))
    private.wrap_checkpoint_callbacks(trainer, patches, partial(paused, names.CHECKPOINT))


class Phases:
    """Phases nest, as forward does in the optimizer's closure; time goes to the innermost."""

    def __init__(self, trainer: Trainer, patches: Patches, recorder: Recorder) -> None:
        self._lap = recorder.lap
        self._enter_range, self._leave_range = recorder.enter_range, recorder.leave_range
        self._has_ranges = recorder.window is not None
        self._stack = [names.OTHER]
        strategy = trainer.strategy
        if trainer.lightning_module.automatic_optimization:
            private.wrap(trainer, patches, "automatic_update", partial(self._in, names.OPTIMIZER))
        else:
            self._watch_manual_updates(trainer, patches)
        private.wrap(trainer, patches, "open_epoch", partial(self._in, names.DATA))
        private.wrap(trainer, patches, "before_fetch", self._before_fetch)
        private.wrap(trainer, patches, "after_fetch", self._after_fetch)
        patches.wrap(strategy, "batch_to_device", self._transfer)
        patches.wrap(strategy, "training_step", partial(self._in, names.FORWARD))
        if trainer.world_size > 1:
            private.wrap(trainer, patches, "barrier", self._barrier)
            patches.wrap(strategy, "backward", partial(_waiting, WaitMark(recorder)))
        patches.wrap(strategy, "backward", partial(self._in, names.BACKWARD))

    def _watch_manual_updates(self, trainer: Trainer, patches: Patches) -> None:
        # Here backward and the update run inside training_step, which may be compiled.
        self._enter = torch.compiler.disable(self._enter)  # type: ignore[method-assign]
        self._leave = torch.compiler.disable(self._leave)  # type: ignore[method-assign]
        patches.wrap(trainer.strategy, "optimizer_step", partial(self._in, names.OPTIMIZER))
        # A module may also call the bare optimizer, of which the strategy hears nothing.
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "register_step_pre_hook"):
                before = optimizer.register_step_pre_hook(lambda *_: self._enter(names.OPTIMIZER))
                after = optimizer.register_step_post_hook(lambda *_: self._leave())
                patches.on_undo(before.remove)
                patches.on_undo(after.remove)

    def _enter(self, phase: str) -> None:
        if (current := self._stack[-1]) != phase:
            self._lap(current)
        self._stack.append(phase)
        if self._has_ranges:
            self._enter_range(phase)

    def _leave(self) -> None:
        if len(self._stack) > 1:
            if self._has_ranges:
                self._leave_range()
            if (phase := self._stack.pop()) != self._stack[-1]:
                self._lap(phase)

    def end_batch(self) -> None:
        """An error that the module caught inside a bare optimizer leaves its phase open."""
        del self._stack[1:]

    def _in(self, phase: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter(phase)
        try:
            return original(*args, **kwargs)
        finally:
            self._leave()

    def _barrier(self, original: Callable[[], None]) -> None:
        self._lap(names.OTHER)
        original()
        self._lap(names.BARRIER)

    def _before_fetch(self, original: Callable[[], None]) -> None:
        self._enter(names.DATA)
        original()

    def _after_fetch(self, original: Callable[[], None]) -> None:
        original()
        self._leave()

    def _transfer(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(self._stack) > 1:  # the module moves a batch itself
            return self._in(names.TRANSFER, original, *args, **kwargs)
        self._enter_range(names.TRANSFER)
        batch = original(*args, **kwargs)
        self._leave_range()
        self._lap(names.TRANSFER)  # since the fetch, so with `on_before_batch_transfer`
        return batch


def _waiting(mark: WaitMark, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mark.watch(args[0] if args else None)
    try:
        return original(*args, **kwargs)
    finally:
        mark.finish()
