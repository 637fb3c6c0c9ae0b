"""Which rank the others waited for.

Ranks that exchange gradients leave backward together, so their step times are equal and say
nothing. What differs is how long each takes from there to the next places where they can meet. A
rank that waits on the way only draws level with the one it waits for. So a rank that is behind all
the others at such a place is late by its own doing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from steptally import names
from steptally.analysis.runs.attempts import Attempt, missing_ranks
from steptally.rows import Step

_ALONE = (names.OPTIMIZER, names.OTHER, names.DATA, names.TRANSFER)
#: The phases up to each meeting: a collective in logging or in the framework's loop; DDP's buffer
#: broadcast or FSDP's first all-gather; the start of backward; and the exchange of gradients.
_LEGS = ((names.OPTIMIZER,), _ALONE, (*_ALONE, names.FORWARD), names.PHASES)

_FEWEST_STEPS = 5
#: Of the step time. Below it, a rank's lateness and a difference between pauses count as noise.
_LEAST_SHARE = 0.05

#: One step, as each rank took it.
Together = Mapping[int, Step]


@dataclass(frozen=True)
class Straggler:
    rank: int
    #: Per step, by which it was behind the next slowest rank: what its catching up would save.
    seconds: float
    #: Where it lost the most.
    phase: str
    #: How many steps were compared.
    steps: int


def straggler(attempts: Sequence[Attempt]) -> Straggler | None:
    if missing_ranks(attempts):  # the one that is missing may be the slowest
        return None
    steps = _comparable(attempts)
    if len(steps) < _FEWEST_STEPS:
        return None
    least = _LEAST_SHARE * fmean(step.time or 0.0 for ranks in steps for step in ranks.values())
    found = [late for leg in _LEGS if (late := _last_to_arrive(steps, leg)) is not None]
    latest = max(found, key=lambda late: late.seconds, default=None)
    return latest if latest is not None and latest.seconds > least else None


def _comparable(attempts: Sequence[Attempt]) -> list[Together]:
    """The ordinary steps that all ranks began level, of the set of ranks that took the most."""
    taken: dict[tuple[int, int], dict[int, Step]] = {}
    ranks_in: dict[int, set[int]] = {}
    for attempt in attempts:
        number, rank = attempt.header.attempt, attempt.header.rank
        for step in attempt.steps:
            ranks_in.setdefault(number, set()).add(rank)
            taken.setdefault((number, step.step), {})[rank] = step
    # Others wait out a rank's longer pause, in that step or the next, and would seem slow for it.
    uneven = {key for key, ranks in taken.items() if _pauses_differ(ranks)}
    by_team: dict[frozenset[int], list[Together]] = {}
    for (number, step_number), ranks in taken.items():
        level = uneven.isdisjoint([(number, step_number), (number, step_number - 1)])
        ordinary = all(step.phases and not step.flags for step in ranks.values())
        if level and ordinary and len(ranks) == len(ranks_in[number]) > 1:
            by_team.setdefault(frozenset(ranks), []).append(ranks)
    return max(by_team.values(), key=len, default=[])


def _pauses_differ(ranks: Together) -> bool:
    paused = [(x.end or 0.0) - (x.start or 0.0) - (x.time or 0.0) for x in ranks.values()]
    return max(paused) - min(paused) > _LEAST_SHARE * max(x.time or 0.0 for x in ranks.values())


def _own_time(step: Step, phases: Sequence[str]) -> float:
    spent = step.phases or {}
    waited = {names.BACKWARD: step.wait, names.OTHER: step.barrier}
    return sum(spent.get(phase, 0.0) - (waited.get(phase) or 0.0) for phase in phases)


def _last_to_arrive(steps: Sequence[Together], leg: Sequence[str]) -> Straggler | None:
    times = {rank: [_own_time(ranks[rank], leg) for ranks in steps] for rank in steps[0]}
    *_, next_slowest, slowest = sorted(times, key=lambda rank: sum(times[rank]))
    behind = [a - b for a, b in zip(times[slowest], times[next_slowest], strict=True)]
    # Close to Student's t at one in ten thousand, from five steps on.
    errors = 3.7 + 16 / (len(steps) - 3.3)
    if fmean(behind) <= errors * stdev(behind) / math.sqrt(len(steps)):
        return None

    def lost_in(phase: str) -> float:
        return sum(
            _own_time(ranks[slowest], [phase]) - _own_time(ranks[next_slowest], [phase])
            for ranks in steps
        )

    return Straggler(slowest, fmean(behind), max(leg, key=lost_in), len(steps))
