"""A regression on sequences, with the faults that lie in loading, and those in the loop's body."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from finding_runs.plan import FEATURES, Plan

_LENGTH, _LONGEST = 16, 48


class Batches:
    """Makes a batch from the numbers of its samples, as a collate function does."""

    def __init__(self, plan: Plan, rank: int = 0) -> None:
        self._plan = plan
        shape = (256, _LONGEST, FEATURES)
        self._pool = np.random.default_rng([plan.seed, rank]).standard_normal(shape, np.float32)

    def __call__(self, samples: Sequence[int]) -> dict[str, Any]:
        plan, ids = self._plan, np.asarray(samples, np.int32)
        step = int(ids[0]) // (plan.batch * plan.ranks * plan.accumulate) + 1
        length = {
            "fixed": _LENGTH,
            "growing": _LENGTH // 2 + (_LONGEST - _LENGTH // 2) * step // plan.steps,
            "varied": _LENGTH + step // 3 % 5,
        }[plan.lengths]
        x = self._pool[ids % len(self._pool), :length]
        if step == plan.corrupt_step:
            x[0, 0, 0] = np.nan
        if plan.load_delay:
            time.sleep(plan.load_delay)
        return {"x": x, "ids": ids}


def training_samples(plan: Plan) -> list[list[int]]:
    """Those of each batch of an epoch, over all ranks."""
    count, batches, first = plan.steps * plan.accumulate * plan.ranks, [], 0
    for number in range(count):
        size = plan.batch + plan.growing_batch * 3 * plan.batch * number // count
        size //= 2 if plan.short_last_batch and number == count - 1 else 1
        batches.append(list(range(first, first + size)))
        first += size
    return batches


def validation_samples(plan: Plan) -> list[list[int]]:
    return [list(range(plan.batch))] * plan.validation_batches


class Burden:
    """What a training step does besides training."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps = 0
        self._kept: list[Any] = []

    def __call__(self) -> None:
        plan = self._plan
        if delay := plan.step_delay + plan.drift * self._steps:
            time.sleep(delay)
        if plan.leak:
            self._kept.append(np.ones(int(plan.leak), np.uint8))
        self._steps += 1
