"""The part that all of our callbacks have in common: Lightning's hooks, passed to one Fit."""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from steptally import names
from steptally.adapters.lightning import private, spawn_summary
from steptally.adapters.lightning.budget import epochs_warning
from steptally.adapters.lightning.fit import Fit
from steptally.adapters.lightning.packages import Callback
from steptally.adapters.torch.callback_spans import CallbackSpans
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Options, Part, merge
from steptally.callbacks.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

#: Beside "callbacks" and not in it: there the state would belong to one class, and Lightning
#: would warn each time a checkpoint is resumed without that class.
STATE_KEY = "steptally"


class CallbackBase(CallbackSpans, Callback):
    """The first of our callbacks on a Trainer passes on the hooks, and the rest share its Fit."""

    def __init__(self, part: Part, options: Options) -> None:
        super().__init__()
        self.part = part
        self.options = options
        self._fit: Fit | None = None
        self._led: Fit | None = None
        self._sharers: list[CallbackBase] = []
        self._summary: dict[str, Any] = {"steps": 0, "notes": ["no fit has run in this process."]}
        # A finished fit leaves its state for a later `save_checkpoint`, or `fit`, of that Trainer.
        self._left: tuple[weakref.ref[Trainer], int, dict[str, Any]] | None = None
        self._enlist(None)

    def _enlist(self, address: str | None) -> None:
        self._address = spawn_summary.register(self, address)
        if self.options.budget is not None:
            epochs_warning.hide_unset_epochs_warning()

    def receive(self, summary: dict[str, Any]) -> None:
        """Take the summary of a spawned or forked fit, in its parent, once the fit has ended."""
        self._summary = summary
        epochs_warning.show_unset_epochs_warning()

    def summary(self) -> dict[str, Any]:
        """The canonical metrics of the current or latest fit, with `steps` and `notes`.

        A metric that could not be measured is absent, and `notes` says why.
        """
        return copy.deepcopy(self._summary) if self._fit is None else self._fit.summary()

    def _recorder(self) -> Recorder | None:
        return None if self._fit is None else self._fit.run.recorder

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options and the last results, and no tie to a running fit."""
        return {**vars(self), "_fit": None, "_led": None, "_sharers": [], "_left": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sharers=[])
        self._enlist(state.get("_address"))

    def _state_left_in(self, trainer: Trainer) -> dict[str, Any] | None:
        if self._left is None:
            return None
        left_in, global_step, state = self._left
        return state if left_in() is trainer and global_step == trainer.global_step else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        ours = [
            callback
            for callback in private.callbacks(trainer)
            if isinstance(callback, CallbackBase)
        ]
        if ours[0] is not self:
            return
        epochs_warning.show_unset_epochs_warning()
        options = merge([callback.options for callback in ours])
        guard = Guard(budgeted=options.budget is not None)
        parts = functools.reduce(operator.or_, (callback.part for callback in ours))

        def in_charge() -> bool:
            return self in private.callbacks(trainer)

        self._led = guard.follow(Fit, trainer, options, parts, guard, in_charge)
        self._sharers = ours
        for callback in ours:
            callback._fit, callback._summary = self._led, {"notes": guard.notes}  # noqa: SLF001
        addresses = [callback._address for callback in ours]  # noqa: SLF001
        guard.call(
            spawn_summary.SENDING,
            spawn_summary.send_at_end,
            trainer,
            addresses,
            self.summary,
            guard,
        )
        if (state := self._state_left_in(trainer)) is not None:
            self._tell(Fit.restore, state, trainer.current_epoch)

    def _tell(self, event: Callable[..., Any], *args: Any) -> Any:
        return None if self._led is None else self._led.follow(event, *args)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._tell(Fit.restore, checkpoint.get(STATE_KEY), checkpoint.get("epoch", 0))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = self._state_left_in(trainer) if self._led is None else self._tell(Fit.state)
        if state is not None:
            checkpoint.setdefault(STATE_KEY, state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(Fit.start)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(Fit.start_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._led is not None:
            self._led.start_batch(batch)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._led is not None and (hooks := self._led.hooks) is not None:
            hooks.before_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (fit := self._led) is not None:
            fit.end_batch(outputs, batch)
            if fit.has_rounds:
                self._end_rounds(trainer, pl_module)

    def _end_rounds(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for number in () if self._led is None else self._led.budget.ended_rounds():
            with self.pause(names.ROUND_END):
                for callback in private.callbacks(trainer):
                    if callable(hook := getattr(callback, "on_round_end", None)):
                        hook(trainer, pl_module, number)
                if callable(hook := getattr(pl_module, "on_round_end", None)):
                    hook(number)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._led is not None and self._led.hooks is not None:
            self._led.hooks.pauses.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._led is not None and self._led.hooks is not None:
            self._led.hooks.pauses.end_validation()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.sanity_checking:
            self._tell(Fit.end_sanity_batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(Fit.before_monitors)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(Fit.end_epoch)
        self._end_rounds(trainer, pl_module)  # the module may have skipped the epoch's rest

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(Fit.end_training)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer, completed=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close(trainer, completed=False)  # Lightning skips `teardown` after an exception

    def _close(self, trainer: Trainer, completed: bool) -> None:
        fit, self._led = self._led, None
        if fit is None:
            return
        if (state := fit.follow(Fit.state)) is not None:
            self._left = (weakref.ref(trainer), trainer.global_step, state)
        fit.close(completed)
        for callback in self._sharers:
            callback._fit, callback._summary = None, fit.summary()  # noqa: SLF001
        self._sharers = []
