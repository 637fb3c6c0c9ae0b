"""Pacers for hand-written loops, where nothing but the count of batches tells where a step ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from steptally.accumulation import Accumulation
from steptally.budget import Budget, EpochShape, Finish
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.position import BatchSize, Position


class LoopCounter(StepCounter):
    """It is given shapes with `accumulate=1`, and its epochs are the passes over the data."""

    #: Whether the last batch of an epoch cuts a step short.
    has_short_steps = False

    def __init__(self, budget: Budget | None, replicas: int, steps: int, batches: int) -> None:
        super().__init__(budget, replicas)
        self.batches = batches  #: in the whole run, earlier attempts included
        if batches:
            self.position = Position(steps, samples=None, tokens=None)

    def set_replicas(self, replicas: int) -> None:
        """The data-parallel size was mistaken, also in the totals of a resumed run. Plan again."""
        at = self.position
        samples, tokens = (n and n * replicas // self.replicas for n in (at.samples, at.tokens))
        self.position, self.replicas = at._replace(samples=samples, tokens=tokens), replicas

    def ends_step(self, ends_pass: bool = False) -> bool:
        """Whether the next batch to be counted does."""
        raise NotImplementedError

    def batches_in(self, steps: int) -> int | None:
        """The batches in the run's first steps, where that is known."""
        raise NotImplementedError

    @property
    def _is_between_steps(self) -> bool:
        raise NotImplementedError

    def count(self, size: BatchSize, ends_pass: bool = False) -> bool:
        """Count a batch, and say whether it ended a step."""
        ends_step = self.ends_step(ends_pass)
        self.batches += 1
        self.advance(size, ends_step=ends_step, ends_epoch=False)
        return ends_step

    @property
    def spent(self) -> bool:
        """Whether to stop here. Unlike `finished`, it may be asked in the middle of a step."""
        return self.finished and (self._is_between_steps or not self.counting_samples)

    def _anchor(self) -> tuple[int, int]:
        return 0, 0

    @property
    def _goes_by_count(self) -> bool:
        """Whether epochs count from the start of the run, wherever the passes really end."""
        return self.shape.declared or self.budget is not None


class CarryingCounter(LoopCounter):
    """For accumulation that runs on across epochs, after `batches` of an earlier attempt."""

    def __init__(
        self, budget: Budget | None, replicas: int, accumulation: Accumulation, batches: int = 0
    ) -> None:
        super().__init__(budget, replicas, accumulation.steps_in(batches), batches)
        self._accumulation = accumulation

    def _finish_of(self, budget: Budget) -> Finish | None:
        finish = super()._finish_of(budget)
        if finish is None or budget.steps is not None:
            return finish
        return Finish(self._accumulation.steps_covering(finish.step), None)

    def _epoch(self) -> float | None:
        at, length = self.position, self.shape.batches
        if not length:
            return None
        return (self.batches if self._goes_by_count else at.epoch * length + at.batch) / length

    def ends_step(self, ends_pass: bool = False) -> bool:
        return self._accumulation.steps_in(self.batches + 1) > self.position.steps

    def batches_in(self, steps: int) -> int:
        return self._accumulation.batches_in(steps)

    @property
    def _is_between_steps(self) -> bool:
        return self.batches_in(self.position.steps) == self.batches


class EpochCounter(LoopCounter):
    """For accumulation that starts afresh in each epoch, after `steps` of an earlier attempt."""

    def __init__(self, budget: Budget | None, replicas: int, accumulate: int, steps: int) -> None:
        # Until an epoch's length is known, the steps are only a lower bound on the batches.
        super().__init__(budget, replicas, steps, steps)
        self.has_short_steps = accumulate > 1
        self._accumulate = accumulate
        self._in_step = 0
        self._planned = False

    def plan(
        self, shapes: Sequence[EpochShape], *, regular: bool = True, limits: Sequence[Budget] = ()
    ) -> None:
        shape = replace(shapes[0], accumulate=self._accumulate)
        super().plan([shape], regular=regular, limits=limits)
        if not self._planned:
            self._planned, self.batches = True, self.batches_in(self.position.steps) or self.batches

    def batches_in(self, steps: int) -> int | None:
        if not (self.shape.batches and self.shape.steps):
            return None if self.has_short_steps else steps
        epochs, steps = divmod(steps, self.shape.steps)
        return epochs * self.shape.batches + steps * self._accumulate

    def _finish_of(self, budget: Budget) -> Finish | None:
        shape = self.shape
        if shape.samples is None and shape.batches and shape.batch_size:
            # Batches may be taken to be full, but an epoch's last step may not.
            shape = replace(shape, samples=shape.batches * shape.batch_size)
        return budget.finish([shape])

    def _epoch(self) -> float | None:
        if self._goes_by_count and self.shape.steps:
            return self.position.steps / self.shape.steps
        return super()._epoch()

    def ends_step(self, ends_pass: bool = False) -> bool:
        if self._in_step + 1 == self._accumulate:
            return True
        if not (length := self.shape.batches):
            return ends_pass
        return ((self.batches if self._goes_by_count else self.position.batch) + 1) % length == 0

    def count(self, size: BatchSize, ends_pass: bool = False) -> bool:
        ends_step = super().count(size, ends_pass)
        self._in_step = 0 if ends_step else self._in_step + 1
        return ends_step

    @property
    def _is_between_steps(self) -> bool:
        return not self._in_step
