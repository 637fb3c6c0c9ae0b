"""One call of `Trainer.fit`, shared by all of our callbacks on that Trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from steptally.adapters.lightning import private
from steptally.adapters.lightning.budget.fit_budget import FitBudget
from steptally.adapters.lightning.budget.ranks import rank_store_of
from steptally.adapters.lightning.budget.training_data import LoaderBatches
from steptally.adapters.lightning.meter import Meter, ValidationTrial
from steptally.adapters.lightning.monitors import TrainerOutputs
from steptally.adapters.patches import Patches
from steptally.adapters.torch.flops.compiled_graphs import watch_compiler
from steptally.adapters.torch.private import Describe
from steptally.adapters.torch.timing.compilations import StepCompiles
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.guard import COMPILATIONS, FOLLOWING, MEASURING, Guard
from steptally.callbacks.options import Options, Part
from steptally.callbacks.recorder import Recorder
from steptally.callbacks.throughput.batch_sizes import SIZES, size_from
from steptally.position import BatchSize, SavedState
from steptally.rows import Start

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_COMPILER = "watching torch.compile"


class Fit:
    """Joins the course, which may raise, to the meter, which may not."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        parts: Part,
        guard: Guard,
        in_charge: Callable[[], bool],
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._parts = parts
        self._guard = guard
        #: Calls one of the methods below. A run that we only measure survives its failing.
        self.follow = guard.follow
        self.has_rounds = options.budget is not None and options.budget.rounds is not None
        self._patches = Patches()
        self._measuring = guard.may_measure()
        try:
            rank_store = rank_store_of(trainer, guard)
            self._outputs = TrainerOutputs(trainer, options, guard, rank_store)
            self._course = FitBudget(trainer, options, self._patches, guard, rank_store, in_charge)
        except BaseException:
            self._patches.undo()
            raise
        self._compiles = StepCompiles()
        self._trial = ValidationTrial()
        self._meter: Meter | None = None
        self._aggregator: Aggregator | None = None
        self._read_size: Callable[[Any], BatchSize] | None = None
        self._size: BatchSize | None = None  #: of the batch that is being trained on
        self._fetched: int | None = None
        self._updates = 0
        # From now, since the sanity check may compile a graph that training uses too.
        if self._measuring and (undo := guard.call(_COMPILER, watch_compiler, self._compiled)):
            self._patches.on_undo(undo)

    def _compiled(self, describe: Describe) -> None:
        in_step = self._meter is not None and self._trainer.training
        self._guard.call(COMPILATIONS, self._compiles.add, describe, in_step)
        if self._meter is not None:
            self._guard.call(MEASURING, self._meter.compiled)

    def restore(self, state: dict[str, Any] | None, epoch: int) -> None:
        saved = None
        if state is not None:
            saved = self._guard.call("restoring the saved state", SavedState.from_dict, state)
        if saved is not None:
            self._outputs.run, self._outputs.attempt = saved.run, saved.attempt
        self._course.restore(saved.position if saved else None, epoch)

    def state(self) -> dict[str, Any] | None:
        course = self._course
        position = course.step_counter.position if course.begun else course.saved
        if self._size is not None and private.batch_is_processed(self._trainer):
            position = course.position_after(self._size)  # a callback ahead of ours is saving
        if position is None:
            return None
        return SavedState(self._outputs.run, self._outputs.attempt, position).to_dict()

    def sanity_batch_done(self) -> None:
        if self._measuring and Part.PROGRESS in self._parts:
            with contextlib.suppress(Exception):  # the same fault is reported when timing starts
                self._trial.tick(self._trainer)

    def start(self) -> None:
        self._outputs.start()
        self._choose_size_reader()
        self._updates = self._trainer.global_step
        if self._measuring:
            self._guard.call(MEASURING, self._start_meter)

    def _start_meter(self) -> None:
        step_counter, trainer = self._course.step_counter, self._trainer
        at, validation_time = step_counter.position, self._trial.validation_time(trainer)
        meter = Meter(trainer, self._options, self._parts, self._guard, self._outputs)
        self._meter, self._aggregator = meter, meter.aggregator
        meter.start(Start(at.steps, at.samples, at.tokens, step_counter.replicas, validation_time))

    def _choose_size_reader(self) -> None:
        wanted = self._measuring and Part.THROUGHPUT in self._parts
        if not (wanted or self._course.step_counter.counting_samples):
            self._read_size = None
        elif self._options.batch_size_fn is not None:
            self._read_size = partial(size_from, self._options.batch_size_fn)
        else:
            self._read_size = self._guard.call(SIZES, LoaderBatches, self._trainer)

    def _size_of(self, batch: Any) -> BatchSize:
        if batch is None:
            return BatchSize(0, 0)
        if self._read_size is None:
            return BatchSize()
        return self._guard.call(SIZES, self._read_size, batch) or BatchSize()

    def start_epoch(self) -> None:
        self._size = None
        self._course.start_epoch()
        if private.argument(self._trainer, "reload_dataloaders_every_n_epochs"):
            self._choose_size_reader()
        if self._meter is not None:
            self._meter.recorder.look_closely()

    def start_batch(self, batch: Any) -> None:
        # Sized now, because training_step may take the batch apart.
        self._fetched = private.batches_fetched(self._trainer)
        shown = batch if self._fetched is None else None
        self._size = self._size_of(shown)
        self._course.start_batch(self._size)
        if self._meter is not None:
            self._meter.start_batch(shown)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._meter is not None:
            self._meter.before_update(optimizer)

    def end_batch(self, outputs: Any, batch: Any) -> None:
        size, self._size = self._size or BatchSize(0, 0), None
        if self._fetched is not None and batch is not None:
            size = self._size_of_own_fetch(batch, self._fetched)
        course, meter = self._course, self._meter
        ends_step = course.end_batch(size)
        if ends_step and not course.automatic and self._options.accumulate is None:
            self._look_for_hidden_accumulation()
        if meter is not None:
            self._guard.call(MEASURING, meter.end_batch, size, outputs)
            if ends_step:
                standing = course.step_counter.standing()
                left = self._guard.call("eta", course.validations_left, standing.steps_left)
                if compilation := self._compiles.end_step(standing.step):
                    meter.recorder.compiled(compilation)
                self._guard.call(MEASURING, meter.end_step, standing, left)

    def _size_of_own_fetch(self, batch: Any, before: int) -> BatchSize:
        if private.batches_fetched(self._trainer) != before + 1:
            fault = ValueError("training_step draws several batches, and only the last is shown")
            self._guard.fail(SIZES, fault)
        size = self._size_of(batch)
        self._course.step_counter.expect(size)
        return size

    def _look_for_hidden_accumulation(self) -> None:
        before, self._updates = self._updates, self._trainer.global_step
        # It stays at zero where the module calls bare optimizers.
        if 0 < before == self._updates:
            self._guard.warn(
                "a batch went by with no optimizer step, and each batch counts as a step. "
                "If training_step accumulates gradients, pass accumulate=."
            )

    def before_monitors(self) -> None:
        if self._meter is not None:
            self._guard.call(MEASURING, self._meter.before_monitors)

    def end_epoch(self) -> None:
        self._size = None
        self._course.end_epoch()
        self.before_monitors()

    def end_training(self) -> None:
        self._course.end_training()
        self._close_meter(completed=True)

    def _close_meter(self, completed: bool) -> None:
        meter, self._meter = self._meter, None
        if meter is not None:
            self._guard.call("closing the run", meter.close, completed)

    @property
    def recorder(self) -> Recorder | None:
        return None if self._meter is None else self._meter.recorder

    def ended_rounds(self) -> range:
        return self._course.ended_rounds()

    def close(self, completed: bool) -> None:
        try:
            self._close_meter(completed)
        finally:
            self._patches.undo()
        if completed:
            self._guard.call("callback_metrics", self._outputs.release_places)
        if completed and self._aggregator and not self._guard.failed & {FOLLOWING, MEASURING}:
            self._outputs.print_summary(self._aggregator)

    def summary(self) -> dict[str, Any]:
        if self._meter is not None:
            self._guard.call(MEASURING, self._meter.recorder.collect)
        if FOLLOWING in self._guard.failed:
            return {"notes": list(self._guard.notes)}
        if self._aggregator is None or MEASURING in self._guard.failed:
            return {
                "steps": self._course.step_counter.position.steps,
                "notes": list(self._guard.notes),
            }
        return self._aggregator.summary()
