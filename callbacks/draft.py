"""A step that the host has reached and the device may not have, and the row that it becomes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from steptally import names
from steptally.callbacks.stalls import Look
from steptally.callbacks.timeline import Reading
from steptally.counts import ParamCount


@dataclass(slots=True)
class Draft:
    batches: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    losses: list[tuple[SupportsFloat, float]] = field(default_factory=list)
    rates: dict[str, SupportsFloat] | None = None
    norms: list[SupportsFloat] | None = None
    looks: tuple[Look, ...] = ()
    count: ParamCount | None = None
    mark: Any = None  #: the step's last
    beside: dict[str, float] | None = None  #: the phases that other threads ended in it
    known: dict[str, Any] = field(default_factory=dict)
    log: bool = False
    flags: tuple[str, ...] = ()
    timed: bool = True

    def times(self, reading: Reading, with_phases: bool) -> dict[str, Any]:
        """The row's fields of time."""
        phases, user_phases = reading.phases, reading.user_phases
        if (wait := phases.pop(names.WAIT, None)) is not None:
            phases[names.BACKWARD] = phases.get(names.BACKWARD, 0.0) + wait
        if (barrier := phases.pop(names.BARRIER, None)) is not None:
            phases[names.OTHER] += barrier
        for name, seconds in self.beside.items() if self.beside else ():
            user_phases[name] = user_phases.get(name, 0.0) + seconds
        return {
            "start": reading.start,
            "end": reading.end,
            "time": sum(phases.values()),
            "phases": phases if with_phases else None,
            "user_phases": user_phases or None,
            "wait": wait,
            "barrier": barrier,
            "rest": reading.rest or None,
        }

    def scalars(self, arrived: bool) -> dict[str, Any]:
        """The row's fields that were fetched from the device."""
        rates, norms = self.rates or {}, self.norms or []
        if not arrived:
            values = [*(loss for loss, _ in self.losses), *rates.values(), *norms]
            if not all(isinstance(value, float) for value in values):
                return {}
        losses = [float(loss) * scale for loss, scale in self.losses]
        return {
            "loss": sum(losses) / len(losses) if losses else None,
            "learning_rates": {group: float(rate) for group, rate in rates.items()} or None,
            "gradient_norm": math.hypot(*map(float, norms)) if norms else None,
        }
