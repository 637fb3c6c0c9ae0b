"""How many validations a run still has to make, for the estimate of its end."""

from __future__ import annotations

from dataclasses import dataclass

from steptally.budget import EpochShape
from steptally.position import Position


@dataclass(frozen=True)
class ValidationSchedule:
    every_batches: int | None  #: None: when the data ends
    every_epochs: int | None = 1  #: None: batches are counted on across epochs
    at_finish: bool = False  #: the last step is followed by one, whatever the schedule

    def left(self, shape: EpochShape, at: Position, steps_left: int) -> int | None:
        """Count the validations to come, with one that is due right after the latest step."""
        every = self.every_batches or shape.batches
        if every is None:
            return None
        if shape.batches is None or shape.steps is None:
            length, now = None, at.batch
            end = now + steps_left * shape.accumulate
        else:
            length, now = shape.batches, at.epoch * shape.batches + at.batch
            epochs, steps = divmod(at.epoch_steps + steps_left, shape.steps)
            end = (at.epoch + epochs) * length + steps * shape.accumulate
        if self.at_finish:
            return self._made(end - 1, every, length) - self._made(now - 1, every, length) + 1
        return self._made(end, every, length) - self._made(now - 1, every, length)

    def _made(self, batches: int, every: int, length: int | None) -> int:
        """The scheduled validations in the first `batches` batches of a run."""
        if self.every_epochs is None or length is None:
            return batches // every
        epochs, batch = divmod(batches, length)
        in_this_epoch = batch // every if (epochs + 1) % self.every_epochs == 0 else 0
        return epochs // self.every_epochs * (length // every) + in_this_epoch
