"""Follows one fit through its data, and ends it on the budget's last step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from steptally.adapters.lightning import private
from steptally.adapters.lightning.budget import progress_bar, samplers, training_data
from steptally.adapters.lightning.budget.limits import Limits
from steptally.adapters.lightning.budget.ranks import CommonEpoch
from steptally.adapters.patches import Patches
from steptally.budget import ceil_div
from steptally.callbacks.budget import loaders
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.callbacks.budget.validations import ValidationSchedule
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Options
from steptally.callbacks.rank_store import RankStore
from steptally.errors import ConfigError
from steptally.position import BatchSize, Position

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_BAR = "setting the progress bar's end"


class FitBudget:
    """Without a budget it only keeps count. `in_charge` is False during the Tuner's trials."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        patches: Patches,
        guard: Guard,
        rank_store: RankStore,
        in_charge: Callable[[], bool],
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._patches = patches
        self._guard = guard
        self._in_charge = in_charge
        self.automatic = trainer.lightning_module.automatic_optimization
        self._budget = None if private.argument(trainer, "fast_dev_run") else options.budget
        self.step_counter = StepCounter(self._budget, training_data.data_parallel(trainer)[1])
        self._limits = Limits(trainer, patches, self.step_counter)
        self._common = CommonEpoch(trainer, rank_store, self._budget)
        self.saved: Position | None = None  #: from a checkpoint, or from this Trainer's last fit
        self.begun = False
        self._keep_counters = False
        self._rounds_done = 0
        self._validates: bool | None = None
        self._validations: ValidationSchedule | None = None
        self._bar_total: int | None = None
        self._check_accumulation()
        samplers.shard_once(trainer, patches, self._budget is not None)
        private.wrap(trainer, patches, "training", self._train)
        private.wrap(trainer, patches, "reset_epoch", self._reset_epoch)
        if self._budget is not None:
            self._limits.prepare(self._budget)
            private.wrap(trainer, patches, "load_data", self._load_data)
            if trainer.progress_bar_callback is not None:
                guard.call(
                    _BAR,
                    progress_bar.show_true_end,
                    trainer.progress_bar_callback,
                    patches,
                    self.step_counter,
                )

    def _check_accumulation(self) -> None:
        ours, trainers = self._options.accumulate, self._trainer.accumulate_grad_batches
        if self.automatic and ours not in (None, trainers):
            raise ConfigError(
                f"accumulate={ours} is for manual optimization, and this Trainer accumulates "
                f"{trainers}. Remove it, and pass Trainer(accumulate_grad_batches={ours})."
            )

    def restore(self, position: Position | None, checkpoint_epoch: int) -> None:
        self.saved = position
        if self._budget is not None:
            self._limits.admit_checkpoint(checkpoint_epoch)

    def _load_data(self, original: Callable[[], None]) -> None:
        """Loading the data ourselves would come before the module's `setup`, and shift the RNG."""
        original()
        if self.begun or not self._in_charge() or not self._has_data():
            return
        self.step_counter.position = self.saved or Position()
        self._plan()
        if self.step_counter.finish is None:
            raise ConfigError(
                f"estimated_stepping_batches cannot be known for {self._budget}, since the loader "
                "has no fixed batch_size. Give it one, or pass steps=."
            )
        self._limits.announce()

    def _has_data(self) -> bool:
        return bool(private.train_loaders(self._trainer)) and self._trainer.num_training_batches > 0

    def _plan(self) -> None:
        trainer, options = self._trainer, self._options
        self.step_counter.plan(
            self._common.shapes(
                training_data.epoch_shapes(trainer, options, self.step_counter.position.epoch)
            ),
            regular=options.batch_size_fn is None
            and not private.argument(trainer, "reload_dataloaders_every_n_epochs"),
            limits=self._limits.as_budgets(),
        )
        self._common.check(self.step_counter)
        self._check_carrying()

    def _check_carrying(self) -> None:
        """DeepSpeed accumulates on into the next epoch, while Lightning counts from its start."""
        counter, shape = self.step_counter, self.step_counter.shape
        if not (self.automatic and self._trainer.strategy.handles_gradient_accumulation):
            return
        if shape.batches is None or shape.batches % shape.accumulate == 0:
            return
        whole = shape.batches - shape.batches % shape.accumulate
        if counter.ends_within(whole):
            return
        problem = (
            f"this strategy carries the last of an epoch's {shape.batches} batches into the next, "
            f"so Lightning's steps and its updates drift apart. Make an epoch a multiple of "
            f"accumulate_grad_batches={shape.accumulate}, as with limit_train_batches."
        )
        if self._budget is not None:
            raise ConfigError(f"{self._budget} cannot be kept: {problem}")
        self._guard.warn(f"steps follows Lightning's count, and {problem}")

    def _train(self, original: Callable[[], None]) -> None:
        trainer, budget = self._trainer, self._budget
        if not self._in_charge():
            if budget is not None:
                self._limits.give_back()
            return original()
        self.begun = True
        states = self._guard.follow(private.loader_states, trainer)
        private.load_data(trainer)  # the user's code, so outside the guard
        self._guard.follow(self._begin, states)
        if self.step_counter.finished:
            return self._guard.warn(self.step_counter.nothing_to_train())
        return original()

    def _begin(self, loader_states: list[dict[str, Any]]) -> None:
        trainer, budget = self._trainer, self._budget
        at = self.step_counter.position = self.saved or self._position_from_loops()
        resumed = bool(at.steps or at.batch)
        if not self._has_data():
            if budget is None:
                return
            raise loaders.no_batches(budget)
        self._plan()
        self._rounds_done = self.step_counter.rounds_done()
        if self.step_counter.finished:
            return
        if budget is not None:
            self._limits.check()
            self._limits.enforce()
            self._warn_of_unshuffled_head()
        if budget is not None or (resumed and samplers.has_epoch_sampler(trainer)):
            axis = at.steps if self.automatic else private.loop_position(trainer)[2]
            private.move_loops(trainer, at, axis)
            self._keep_counters = at.batch > 0
            if resumed:
                samplers.resume_data(trainer, at, loader_states)

    def _position_from_loops(self) -> Position:
        """For a run that began without us. Its samples were not counted."""
        epoch, batch, total = private.loop_position(self._trainer)
        if total == 0:
            return Position()
        accumulate = training_data.accumulation(self._trainer, self._options)
        steps = self._trainer.global_step
        if not self.automatic:
            earlier_steps = epoch * ceil_div(ceil_div(total - batch, max(epoch, 1)), accumulate)
            steps = earlier_steps + batch // accumulate
        return Position(steps, epoch, batch, batch // accumulate, samples=None, tokens=None)

    def _warn_of_unshuffled_head(self) -> None:
        for loader in private.train_loaders(self._trainer):
            if (warning := loaders.unshuffled_head(self._budget, loader)) is not None:
                self._guard.warn(warning)

    def _reset_epoch(self, original: Callable[[], None]) -> None:
        if not self._keep_counters:
            return original()
        self._keep_counters = False
        # The hooks at the start of an epoch do not run again, so make up for two of them.
        if self.automatic:
            self._trainer.accumulate_grad_batches = self.step_counter.shape.accumulate
        self._refresh_bar()
        return None

    def _refresh_bar(self) -> None:
        self._bar_total = self.step_counter.batches_in_epoch()
        if self._budget is not None:
            self._guard.call(_BAR, progress_bar.refresh_total, self._trainer, self._bar_total)

    def start_epoch(self) -> None:
        self.step_counter.enter_epoch(self._trainer.current_epoch)
        self._replan()

    def _replan(self) -> None:
        """The loader may have been reloaded, or the accumulation changed."""
        self._plan()
        self._validates = self._validations = None
        if self._budget is not None:
            self._limits.enforce()
            self._bar_total = self.step_counter.batches_in_epoch()

    def start_batch(self, size: BatchSize) -> None:
        counter = self.step_counter
        if self.automatic and self._trainer.accumulate_grad_batches != counter.shape.accumulate:
            self._replan()
        if counter.position.batch == self._bar_total:
            self._refresh_bar()
        counter.expect(size)

    def _borders(self) -> tuple[bool, bool]:
        """Whether the current batch ends a step, and an epoch."""
        trainer, counter = self._trainer, self.step_counter
        ends_epoch = trainer.is_last_batch
        if not self.automatic:
            return ends_epoch or (
                counter.position.batch + 1
            ) % counter.shape.accumulate == 0, ends_epoch
        ends_step = trainer.accumulate_grad_batches == 1 or not private.is_accumulating(trainer)
        return ends_step, ends_epoch

    def position_after(self, size: BatchSize) -> Position:
        return self.step_counter.after(size, *self._borders())

    def end_batch(self, size: BatchSize) -> bool:
        """Count the batch, and say whether it ended a step."""
        (ends_step, ends_epoch), counter = self._borders(), self.step_counter
        if (
            ends_epoch
            and counter.shape.declared
            and counter.position.batch + 1 != counter.shape.batches
        ):
            self._warn_of_wrong_length(counter.position.batch + 1)
        counter.advance(size, ends_step, ends_epoch)
        if ends_step and counter.finished:
            self._limits.stop()
        return ends_step

    def ended_rounds(self) -> range:
        """The numbers of those that have ended since the last call."""
        before, self._rounds_done = self._rounds_done, self.step_counter.rounds_done()
        return range(before + 1, self._rounds_done + 1)

    def _warn_of_wrong_length(self, batches: int) -> None:
        if self._trainer.ckpt_path is None and self.step_counter.position.epoch == 0:
            self._guard.warn(loaders.wrong_length(batches, self.step_counter.shape.batches))

    def end_epoch(self) -> None:
        trainer, counter = self._trainer, self.step_counter
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopped and not trainer.is_last_batch:
            return
        empty = counter.position.epoch == trainer.current_epoch and counter.position.batch == 0
        counter.enter_epoch(trainer.current_epoch + 1)
        if self._budget is None or counter.finished:
            return
        if empty and not trainer.is_last_batch:
            instead = "a DataLoader or another iterable"
            raise loaders.ran_out(self._budget, counter.position.steps, instead)
        self._plan()
        if counter.finished:  # the module has skipped the rest of the last epoch
            self._limits.stop()
        else:
            self._limits.enforce()

    def end_training(self) -> None:
        counter, trainer = self.step_counter, self._trainer
        if counter.finished:
            private.save_final_checkpoints(trainer)
            if counter.finish is not None and counter.finish.step != counter.position.steps:
                self._guard.note(
                    f"real batch sizes reached {self._budget} at step {counter.position.steps}; "
                    f"estimated_stepping_batches gave {counter.finish.step}."
                )
        elif self._budget is not None:
            self._guard.note(f"the Trainer stopped the run before it reached {self._budget}.")

    def validations_left(self, steps_left: int | None) -> int | None:
        if steps_left is None:
            return None
        trainer: Any = self._trainer
        if self._validates is None:
            self._validates = trainer.enable_validation  # slow, so it is asked once an epoch
        if not self._validates:
            return 0
        if private.validates_by_the_clock(trainer):
            return None
        if self._validations is None:
            every = trainer.val_check_batch
            self._validations = ValidationSchedule(
                None if every == float("inf") else every,
                trainer.check_val_every_n_epoch,
                at_finish=self._budget is not None,
            )
        return self._validations.left(
            self.step_counter.shape, self.step_counter.position, steps_left
        )
