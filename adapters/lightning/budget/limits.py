"""A budget, expressed in the limits that a Trainer obeys."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from steptally.adapters.lightning import private
from steptally.adapters.patches import Patches
from steptally.budget import Budget
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.errors import ConfigError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

#: What an unset max_epochs has become before any hook runs.
_UNSET_EPOCHS = 1000
_NONE = -1


class Limits:
    """Holds the user's own limits, and sets the Trainer's for the length of one fit."""

    def __init__(self, trainer: Trainer, patches: Patches, counter: StepCounter) -> None:
        self._trainer = trainer
        self._patches = patches
        self._step_counter = counter
        self._automatic = trainer.lightning_module.automatic_optimization
        self._found_epochs = trainer.max_epochs
        unset = trainer.max_epochs in (_NONE, _UNSET_EPOCHS)
        self._max_epochs = None if unset else trainer.max_epochs
        self._max_steps = None if trainer.max_steps == _NONE else trainer.max_steps

    def _set(self, **limits: int | None) -> None:
        private.set_limits(self._trainer, self._patches, **limits)

    def as_budgets(self) -> list[Budget]:
        """The user's limits, which give `progress` its end in a run without a budget."""
        if self._max_steps is not None and not self._automatic:
            return []  # it counts optimizer calls, and only the module knows how many a step makes
        budgets = [Budget.of(self._max_epochs or None, None, None)]
        budgets.append(Budget.of(None, self._max_steps or None, None))
        return [budget for budget in budgets if budget is not None]

    def prepare(self, budget: Budget) -> None:
        """Set the limits that must be in place before the data is loaded.

        With no epoch limit, the Trainer's estimate of the steps would never load it.
        """
        if self._trainer.limit_train_batches == 0:
            raise self._cut_short("limit_train_batches", 0, "above 0")
        self._set(max_epochs=math.ceil(budget.epochs or _UNSET_EPOCHS))

    def admit_checkpoint(self, epoch: int) -> None:
        """Raise max_epochs so that Lightning accepts a checkpoint from beyond it."""
        self._set(max_epochs=max(self._trainer.max_epochs or 0, epoch + 1))

    def give_back(self) -> None:
        """Restore the Trainer's limits for a Tuner's trial, which sets its own."""
        self._set(max_epochs=self._found_epochs)

    def check(self) -> None:
        if (finish := self._step_counter.finish) is None:
            return
        calls = finish.step * (1 if self._automatic else max(len(self._trainer.optimizers), 1))
        if self._max_steps is not None and self._max_steps < calls:
            raise self._cut_short("max_steps", self._max_steps, f"to at least {calls}")
        if self._max_epochs is not None and self._max_epochs < (finish.epochs or 1):
            raise self._cut_short(
                "max_epochs", self._max_epochs, f"to at least {finish.epochs or 1}"
            )

    def _cut_short(self, name: str, value: int, needed: str) -> ConfigError:
        return ConfigError(
            f"Trainer({name}={value}) would end the run before its budget of "
            f"{self._step_counter.budget}. Remove {name}, or raise it {needed}."
        )

    def announce(self) -> None:
        """Make `estimated_stepping_batches` give the budget."""
        if (finish := self._step_counter.finish) is not None:
            self._set(max_steps=finish.step, max_epochs=finish.epochs or _UNSET_EPOCHS)

    def enforce(self) -> None:
        """Move the Trainer's limits out of the way, so that the step counter ends the run."""
        finish, counting = self._step_counter.finish, self._step_counter.counting_samples
        steps = self._max_steps or _NONE
        if finish is not None and not counting:
            # Under manual optimization, max_steps counts each call of each optimizer.
            steps = finish.step if self._automatic else _NONE
        epochs = self._max_epochs or _NONE
        if finish is not None and finish.epochs is not None:
            epochs = self._capped(max(finish.epochs, self._step_counter.position.epoch + 1))
        self._set(max_steps=steps, max_epochs=epochs)

    def _capped(self, epochs: int) -> int:
        return min(epochs, self._max_epochs or epochs)

    def stop(self) -> None:
        """End the run after this batch, by way of validation and the end-of-epoch hooks."""
        self._trainer.should_stop = True
        self._set(min_epochs=0, min_steps=None)
        if self._trainer.check_val_every_n_epoch is not None:
            self._patches.assign(self._trainer, "check_val_every_n_epoch", 1)
