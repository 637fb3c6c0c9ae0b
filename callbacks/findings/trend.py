"""A bounded sample of one attempt's steps, in which `slowdown` looks for a drift."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from itertools import repeat

from steptally import names
from steptally.rows import Step

_MOST_POINTS = 256
_ALL = 2**32
#: Hashing by the golden ratio spreads the sample evenly, and aliases with no period in the run.
_GOLDEN = 0x9E3779B9

#: The indices in a point. `WORK` is FLOPs, tokens and samples; 0 stands for unknown.
STEP, VALUE, WORK, PHASES = 0, 1, range(2, 5), range(5, 5 + len(names.PHASES))

Point = Sequence[float]


class StepSample:
    """A bounded sample of steps, chosen by step number alone so that a replay keeps the same."""

    def __init__(self, read: Callable[[Step], list[float]]) -> None:
        self.points: list[Point] = []
        self._read = read
        self._below = _ALL

    def add(self, steps: Sequence[Step]) -> None:
        below = self._below
        kept = [step for step in steps if step.step * _GOLDEN % _ALL < below]
        while len(self.points) + len(kept) > _MOST_POINTS:
            below = self._below = below // 2
            kept = [step for step in kept if step.step * _GOLDEN % _ALL < below]
            self.points = [p for p in self.points if int(p[STEP]) * _GOLDEN % _ALL < below]
        self.points += [array("d", [step.step, *self._read(step)]) for step in kept]


def _step_time(step: Step) -> list[float]:
    phases = step.phases or {}
    work = sum((step.flops or {}).values()), step.tokens or 0, step.samples or 0
    return [step.time or 0.0, *work, *map(phases.get, names.PHASES, repeat(0.0))]


def _memory(step: Step) -> list[float]:
    return [step.memory or 0]


def _host_memory(step: Step) -> list[float]:
    return [step.host_memory or 0]


class Trend:
    """The step time and the memory of one attempt, sampled over its steps."""

    def __init__(self) -> None:
        self.steps = 0  #: the ordinary ones
        self.step_time = StepSample(_step_time)
        self.memory = StepSample(_memory)
        self.host_memory = StepSample(_host_memory)

    def add(self, steps: Sequence[Step], ordinary: Sequence[Step]) -> None:
        self.steps += len(ordinary)
        self.step_time.add(ordinary)
        self.memory.add([step for step in steps if step.memory is not None])
        self.host_memory.add([step for step in steps if step.host_memory is not None])
