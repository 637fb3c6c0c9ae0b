"""Counts steps against the budget. It is outside the guard: a budget holds, or it raises."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import msgspec

from steptally.budget import Budget, EpochShape, Finish, ceil_div
from steptally.errors import ConfigError
from steptally.position import BatchSize, Position


class StepProgress(msgspec.Struct, frozen=True):
    """How far a run has come after a step. None stands for unknown."""

    step: int
    epoch: float | None = None
    share: float | None = None  #: of the whole run
    steps_left: int | None = None


class StepCounter:
    """Counts the batches that an adapter reports, and says when the run is `finished`."""

    def __init__(self, budget: Budget | None, replicas: int = 1) -> None:
        self.budget = budget
        self.replicas = replicas
        self.position = Position()
        self.batches = 0  #: in the whole run; only a LoopCounter has an earlier attempt's too
        self._in_step = 0  #: batches of the step under way
        self.shape = EpochShape()
        #: How `epoch` is found: from the start of the run, and not of the pass; and in batches.
        self._epochs_by_count = self._epochs_in_batches = False
        self.finish: Finish | None = None
        #: True if real batch sizes decide the end; `finish` is then a forecast at best.
        self.counting_samples = False
        #: The shapes of the epochs to come, the first one's number, and the steps before it.
        self._outlook: tuple[Sequence[EpochShape], int, int] = ([self.shape], 0, 0)
        self._round_ends: dict[int, int] = {}

    def plan(
        self, shapes: Sequence[EpochShape], *, regular: bool = True, limits: Sequence[Budget] = ()
    ) -> None:
        """Find the last step, from the shapes of this epoch and of those to come.

        Call it again whenever they change. `regular=False` says that batches may not have the
        sizes in the shape. `limits` are the framework's own, for a run without a budget.
        """
        self.shape = shape = shapes[0]
        at, self._round_ends = self.position, {}
        self._outlook = (shapes, at.epoch, at.steps - at.epoch_steps)
        self._epochs_by_count = shape.declared
        if shape.declared:
            self._outlook = (shapes, 0, 0)
        if self.budget is None:
            ends = [self._finish_of(limit) for limit in limits]
            known = [end for end in ends if end is not None]
            all_known = known and len(known) == len(ends)
            self.finish = min(known, key=lambda end: end.step) if all_known else None
            return
        self.finish = self._finish_of(self.budget)
        # Ranks that each counted their own samples could stop on different steps, and hang.
        self.counting_samples = (
            self.budget.samples is not None
            and self.replicas == 1
            and at.samples is not None
            and not (regular and shape.samples is not None and not shape.declared)
        )
        if self.finish is None and not self.counting_samples:
            raise self._cannot_plan()
        if self.finish is not None and self.finish.step < (self.budget.rounds or 0):
            raise ConfigError(
                f"{self.budget} is {self.finish.step} steps in all, so a round would be empty. "
                "Raise epochs_per_round=, use smaller batches, or pass steps_per_round=."
            )

    def _finish_of(self, budget: Budget) -> Finish | None:
        return budget.finish(*self._outlook)

    def round_end(self, number: int) -> int:
        """Return the last step of a round, once a budget in rounds has been planned."""
        if number not in self._round_ends:
            assert self.budget is not None
            finish = self._finish_of(self.budget.first(number))
            assert finish is not None
            self._round_ends = {number: finish.step}  # a loop asks for the same in each step
        return self._round_ends[number]

    def rounds_done(self) -> int:
        if self.finish is None or self.budget is None or self.budget.rounds is None:
            return 0
        rounds = range(1, self.budget.rounds + 1)
        return bisect_right(rounds, self.position.steps, key=self.round_end)

    def _cannot_plan(self) -> ConfigError:
        if self.budget is not None and self.budget.epochs is not None:
            return ConfigError(
                f"{self.budget} needs the length of the data, and this loader has none. "
                "Pass dataset_size= or batches_per_epoch=."
            )
        why = "the samples so far are unknown"
        if self.replicas > 1:
            why = "several processes cannot count them without waiting for each other"
        return ConfigError(
            f"{self.budget} needs a loader with a fixed batch_size here, since {why}. "
            "Give the loader a batch_size, or pass steps=."
        )

    def expect_unknown_size(self) -> None:
        """Call before training on a batch of unknown size, in case the budget counts samples."""
        if self.counting_samples and self.finish is None:
            raise ConfigError(
                f"{self.budget} needs the size of each batch, and this one does not show it. "
                "Pass a batch_size_fn= that returns it, or use steps=."
            )
        self.counting_samples = False

    def count(
        self, size: BatchSize, ends_step: bool, ends_epoch: bool = False
    ) -> StepProgress | None:
        """Count a batch. If it ends a step, return how far the run has come."""
        self.position = at = self.position.after_batch(size, self.replicas, ends_step, ends_epoch)
        self.batches += 1
        if not ends_step:
            self._in_step += 1
            return None
        steps, finish, epoch, self._in_step = at.steps, self.finish, None, 0
        if per_epoch := self.shape.steps:
            if self._epochs_by_count:
                epoch = (self.batches if self._epochs_in_batches else steps) / per_epoch
            else:
                in_epoch = at.batch if self._epochs_in_batches else at.epoch_steps
                epoch = (at.epoch * per_epoch + in_epoch) / per_epoch
        if self.counting_samples and self.budget and self.budget.samples and at.samples:
            left = ceil_div(max(self.budget.samples - at.samples, 0) * steps, at.samples)
            return StepProgress(steps, epoch, min(at.samples / self.budget.samples, 1.0), left)
        # Without a budget, the framework's limit may have been raised since the plan was made.
        if finish is None or self.counting_samples or (self.budget is None and steps > finish.step):
            return StepProgress(steps, epoch)
        if steps >= finish.step:
            return StepProgress(steps, epoch, 1.0, 0)
        return StepProgress(steps, epoch, steps / finish.step, finish.step - steps)

    def enter_epoch(self, epoch: int) -> None:
        """Follow the loop to `epoch`, also where the last one ended sooner than planned."""
        if epoch != self.position.epoch:
            self.position = self.position.at_epoch(epoch)

    @property
    def finished(self) -> bool:
        """Whether the budget is spent. Ask at the end of a step."""
        if self.budget is None:
            return False
        if self.counting_samples:
            return (self.position.samples or 0) >= (self.budget.samples or 0)
        return self.finish is not None and self.position.steps >= self.finish.step

    def missed_samples(self, budget: Budget | None = None) -> str | None:
        """Return a warning if a run that followed a plan in samples has ended over a step off."""
        budget, seen = budget or self.budget, self.position.samples
        if budget is None or budget.samples is None or not seen or not self.position.steps:
            return None
        full_step = (self.shape.batch_size or 0) * self.shape.accumulate
        if abs(seen - budget.samples) <= max(full_step, seen / self.position.steps):
            return None
        return (
            f"{budget} was planned from full batches, and by this process's count the run ended at "
            f"{seen:,}. Pass dataset_size= for data with no length, or use steps=."
        )

    def nothing_to_train(self) -> str:
        return f"the run has already reached {self.budget}, so nothing was trained."

    def _batches_to(self, finish: Finish) -> int:
        """Count from the start of the current epoch, as if that went on for long enough."""
        at = self.position
        return (finish.step - at.steps + at.epoch_steps) * self.shape.accumulate

    def ends_within(self, batches: int) -> bool:
        """Say whether the run is over once the current epoch has had this many batches."""
        return self.finish is not None and self._batches_to(self.finish) <= batches

    def batches_in_epoch(self) -> int | None:
        """Return how many batches the current epoch will have had when it, or the run, ends."""
        at, shape = self.position, self.shape
        if self.finish is None:
            return shape.batches
        to_finish = self._batches_to(self.finish)
        if shape.batches is None or at.batch >= shape.batches:  # the data outlasts its length
            return to_finish
        return min(shape.batches, to_finish)
