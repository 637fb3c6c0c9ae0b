"""A step that the host has reached and the device may not have, and the row that it becomes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from steptally import names
from steptally.callbacks.backend import Memory
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.params.stalled_weights import PendingSample
from steptally.callbacks.tape import Reading
from steptally.counts import ParamCount
from steptally.flops import Flops
from steptally.rows import Step

#: The loss, the learning rates and the gradient norm.
Scalars = tuple[float | None, dict[str, float] | None, float | None]
NO_SCALARS: Scalars = (None, None, None)


class _Times(NamedTuple):
    start: float | None = None
    end: float | None = None
    time: float | None = None
    phases: Mapping[str, float] | None = None
    user_phases: Mapping[str, float] | None = None
    wait: float | None = None
    barrier: float | None = None
    rest: float | None = None


class PendingStep:
    """The defaults are on the class, so that a step pays only for what it sets."""

    standing: StepProgress
    axis: int
    validations_left: int | None
    flops: Flops | None
    batches: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    losses: tuple[tuple[SupportsFloat, float], ...] = ()
    rates: Mapping[str, SupportsFloat] | None = None
    norms: Sequence[SupportsFloat] | None = None
    peak_memory: int | None = None
    memory = Memory(None)
    looks: tuple[PendingSample, ...] = ()
    count: ParamCount | None = None
    mark: Any = None  #: the step's last
    beside: dict[str, float] | None = None  #: the phases that other threads ended in it
    log = False
    flags: tuple[str, ...] = ()
    timed = True

    def row(self, reading: Reading | None, with_phases: bool, scalars: Scalars) -> Step:
        times = self._times(reading, with_phases) if reading and self.timed else _Times()
        step, epoch, progress, steps_left = self.standing
        flops = self.flops
        return Step(
            step,
            self.axis,
            self.flags,
            times.start,
            times.end,
            times.time,
            times.phases,
            times.user_phases,
            self.batches,
            self.samples,
            self.tokens,
            *scalars,
            self.peak_memory,
            epoch,
            progress,
            steps_left,
            self.validations_left,
            flops.model if flops else None,
            flops.recomputed if flops else None,
            (flops.modules or None) if flops else None,
            times.wait,
            times.barrier,
            times.rest,
            *self.memory,
        )

    def _times(self, reading: Reading, with_phases: bool) -> _Times:
        start, end, phases, user_phases, rest = reading
        if (wait := phases.pop(names.WAIT, None)) is not None:
            phases[names.BACKWARD] = phases.get(names.BACKWARD, 0.0) + wait
        if (barrier := phases.pop(names.BARRIER, None)) is not None:
            phases[names.OTHER] += barrier
        for name, seconds in self.beside.items() if self.beside else ():
            user_phases[name] = user_phases.get(name, 0.0) + seconds
        time, shown = sum(phases.values()), phases if with_phases else None
        return _Times(start, end, time, shown, user_phases or None, wait, barrier, rest or None)

    def scalars(self, arrived: bool) -> Scalars:
        """The row's fields that were fetched from the device."""
        rates, norms = self.rates or {}, self.norms or ()
        if not arrived:
            values = [*(loss for loss, _ in self.losses), *rates.values(), *norms]
            if not all(isinstance(value, float) for value in values):
                return NO_SCALARS
        losses = [float(loss) * scale for loss, scale in self.losses]
        return (
            sum(losses) / len(losses) if losses else None,
            {group: float(rate) for group, rate in rates.items()} or None,
            math.hypot(*map(float, norms)) if norms else None,
        )
