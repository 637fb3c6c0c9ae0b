"""Tells the recorder which phase, or which pause, a Trainer is in.

Hooks would not do: other callbacks run between them and the work, and none follows a fetch, an
update or a checkpoint. So the methods that do the work are wrapped for the length of the fit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from steptally import names
from steptally.adapters.lightning import private
from steptally.adapters.patches import Around, Patches
from steptally.adapters.torch.private import outside_graphs
from steptally.adapters.torch.timing.backward import WaitMark
from steptally.callbacks.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_VALIDATION = "timing the start of the validation loader"


class PauseHooks:
    """Keeps validation and checkpoints out of the step time."""

    def __init__(self, trainer: Trainer, patches: Patches, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inside: set[str] = set()
        self._validation = contextlib.ExitStack()
        validating = partial(self._paused, names.VALIDATION)
        recorder.guard.call(_VALIDATION, private.wrap, trainer, patches, "validation", validating)
        saving = partial(self._paused, names.CHECKPOINT)
        patches.wrap(trainer, "save_checkpoint", saving)
        private.wrap_checkpoint_callbacks(trainer, patches, saving)

    def _paused(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in self._inside:  # one save passes through several of the wrapped methods
            return original(*args, **kwargs)
        self._inside.add(name)
        try:
            with self._recorder.span(name, pause=True):
                return original(*args, **kwargs)
        finally:
            self._inside.discard(name)

    def start_validation(self) -> None:
        """Go by the public hooks where the validation loop could not be wrapped."""
        if _VALIDATION in self._recorder.guard.failed:
            self._validation.enter_context(self._recorder.span(names.VALIDATION, pause=True))

    def end_validation(self) -> None:
        self._validation.close()


def watch_phases(patches: Patches, trainer: Trainer, recorder: Recorder) -> None:
    """Wrap the methods that do each phase's work. Of nested phases, the innermost gets the time."""
    strategy, enter, leave = trainer.strategy, recorder.enter, recorder.leave
    is_manual = not trainer.lightning_module.automatic_optimization
    if is_manual:  # backward and the update then run inside training_step, which may be compiled
        enter, leave = outside_graphs(enter), outside_graphs(leave)

    def within(phase: str) -> Around:
        def run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            enter(phase)
            try:
                return original(*args, **kwargs)
            finally:
                leave()

        return run

    def before_fetch(original: Callable[[], None]) -> None:
        enter(names.DATA)
        original()

    def after_fetch(original: Callable[[], None]) -> None:
        original()
        leave()

    def transfer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(recorder.phases) > 1:  # the module moves a batch itself
            enter(names.TRANSFER)
        else:  # no mark, so that it begins at the fetch and holds `on_before_batch_transfer` too
            recorder.phases.append(names.TRANSFER)
            if recorder.is_profiling:
                recorder.enter_range(names.TRANSFER)
        try:
            return original(*args, **kwargs)
        finally:
            leave()

    def barrier(original: Callable[[], None]) -> None:
        recorder.lap(names.OTHER)
        original()
        recorder.lap(names.BARRIER)

    if is_manual:
        patches.wrap(strategy, "optimizer_step", within(names.OPTIMIZER))
        # A module may also call the bare optimizer, of which the strategy hears nothing.
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "register_step_pre_hook"):
                before = optimizer.register_step_pre_hook(lambda *_: enter(names.OPTIMIZER))
                patches.on_undo(before.remove)
                patches.on_undo(optimizer.register_step_post_hook(lambda *_: leave()).remove)
    else:
        private.wrap(trainer, patches, "automatic_update", within(names.OPTIMIZER))
    private.wrap(trainer, patches, "open_epoch", within(names.DATA))
    private.wrap(trainer, patches, "before_fetch", before_fetch)
    private.wrap(trainer, patches, "after_fetch", after_fetch)
    patches.wrap(strategy, "batch_to_device", transfer)
    patches.wrap(strategy, "training_step", within(names.FORWARD))
    if trainer.world_size > 1:
        private.wrap(trainer, patches, "barrier", barrier)
        patches.wrap(strategy, "backward", partial(_waiting, WaitMark(recorder)))
    patches.wrap(strategy, "backward", within(names.BACKWARD))


def _waiting(mark: WaitMark, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mark.watch(args[0] if args else None)
    try:
        return original(*args, **kwargs)
    finally:
        mark.finish()
