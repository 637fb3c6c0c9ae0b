"""The step counter of a hand-written loop, where only the count of batches shows a step's end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from steptally.accumulation import Accumulation
from steptally.budget import Budget, EpochShape, Finish
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.position import Position


class LoopCounter(StepCounter):
    """Counts a hand-written loop's steps. An epoch is a pass, and shapes come with `accumulate=1`.

    `accumulate` is the batches in a step, where an epoch's last batch also ends one. It is an
    `Accumulation` where steps run on across epochs. `batches` and `steps` are an earlier attempt's.
    """

    def __init__(
        self,
        budget: Budget | None,
        replicas: int,
        accumulate: int | Accumulation,
        steps: int = 0,
        batches: int | None = None,
    ) -> None:
        super().__init__(budget, replicas)
        self._carried = accumulate if isinstance(accumulate, Accumulation) else None
        self._accumulate = 1 if isinstance(accumulate, Accumulation) else accumulate
        #: Whether the last batch of an epoch cuts a step short.
        self.has_short_steps = self._accumulate > 1
        self.each_batch_steps = accumulate == 1 if self._carried is None else self._carried.is_one
        # Until an epoch's length is known, this may be only a lower bound.
        self.batches = (self.batches_in(steps) or steps) if batches is None else batches
        self._epochs_in_batches = self._carried is not None  # a shape's steps are then its batches
        if self._carried is not None:
            steps = self._carried.steps_in(self.batches)
            self._in_step = self.batches - self._carried.batches_in(steps)
        if self.batches:
            self.position = Position(steps, samples=None, tokens=None)
        self._is_planned = False

    def rewind(self) -> None:
        """Go back to the start of the run, to count an earlier attempt's batches again."""
        self.position, self.batches, self._in_step = Position(), 0, 0

    def set_replicas(self, replicas: int) -> None:
        """Correct the data-parallel size, also in the totals of a resumed run. Then plan again."""
        at = self.position
        samples, tokens = (n and n * replicas // self.replicas for n in (at.samples, at.tokens))
        self.position, self.replicas = at._replace(samples=samples, tokens=tokens), replicas

    def plan(
        self, shapes: Sequence[EpochShape], *, regular: bool = True, limits: Sequence[Budget] = ()
    ) -> None:
        shape = replace(shapes[0], accumulate=self._accumulate)
        super().plan([shape], regular=regular, limits=limits)
        self._epochs_by_count |= self.budget is not None
        if self.has_short_steps and not self._is_planned:
            self.batches = self.batches_in(self.position.steps) or self.batches
        self._is_planned = True

    def _finish_of(self, budget: Budget) -> Finish | None:
        shape = self.shape
        if shape.samples is None and shape.batches and shape.batch_size:
            # Batches may be taken to be full, but an epoch's last step may not.
            shape = replace(shape, samples=shape.batches * shape.batch_size)
        finish = budget.finish([shape])
        if self._carried is None or finish is None or budget.steps is not None:
            return finish
        return Finish(self._carried.steps_covering(finish.step), None)

    def batches_in(self, steps: int) -> int | None:
        """Return the batches in the run's first steps, where that is known."""
        if self._carried is not None:
            return self._carried.batches_in(steps)
        if not (self.shape.batches and self.shape.steps):
            return None if self.has_short_steps else steps
        epochs, steps = divmod(steps, self.shape.steps)
        return epochs * self.shape.batches + steps * self._accumulate

    def next_ends_step(self, ends_pass: bool) -> bool:
        """Say whether the next batch ends a step. `ends_pass` says that it is the data's last."""
        if self._carried is not None:
            return self._carried.steps_in(self.batches + 1) > self.position.steps
        if self._in_step + 1 == self._accumulate:
            return True
        if not (length := self.shape.batches):
            return ends_pass
        # Under a budget, epochs count from the start of the run, wherever the passes really end.
        by_count = self.shape.declared or self.budget is not None
        return ((self.batches if by_count else self.position.batch) + 1) % length == 0

    @property
    def spent(self) -> bool:
        """Whether to stop here. Unlike `finished`, it may be asked in the middle of a step."""
        return self.finished and not (self._in_step and self.counting_samples)
