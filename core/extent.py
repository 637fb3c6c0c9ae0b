"""Works out for `plan` the steps and batches in a budget, without a data loader."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from steptally.budget import Budget, EpochShape, ceil_div, count_batches
from steptally.errors import ConfigError


class Extent(NamedTuple):
    """The length of a planned run."""

    steps: int
    #: On one device, in full batches. A short one counts as its share of a full one.
    batches: Fraction
    steps_per_epoch: int | None


def extent_of(
    budget: Budget,
    *,
    accumulate: int,
    batches_per_epoch: int | None,
    dataset_size: int | None,
    batch_size: int | None,
    world_size: int,
    drop_last: bool,
) -> Extent:
    """Return the length of a run. The arguments are those of `step_budget`, already checked."""
    batches = batches_per_epoch
    filled = Fraction(batches or 0)
    if dataset_size is not None:
        if batch_size is None:
            raise ConfigError(
                f"dataset_size={dataset_size} needs the size of a batch. Pass batch_size=, for one "
                "device, or batches_per_epoch= instead."
            )
        batches = count_batches(dataset_size, batch_size, world_size, drop_last)
        filled = min(Fraction(batches), Fraction(ceil_div(dataset_size, world_size), batch_size))
    full_batch = None if batch_size is None else batch_size * world_size
    samples = int(filled * full_batch) if filled and full_batch else None
    shape = EpochShape(batches, accumulate, full_batch, samples)
    if (finish := budget.finish([shape])) is None:
        raise ConfigError(
            f"{budget} needs the size of a batch. Pass batch_size=, for one device."
            if budget.epochs is None
            else f"{budget} needs the length of the data. "
            "Pass batches_per_epoch=, or dataset_size= with batch_size=."
        )
    # Only an epoch's last step can be short, and a part of an epoch stops before it.
    whole, rest = divmod(finish.step, shape.steps) if shape.steps else (0, finish.step)
    return Extent(finish.step, whole * filled + rest * accumulate, shape.steps)
