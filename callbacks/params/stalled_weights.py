"""Decides, from a few looks at gradients and weights, which trainable weights do not train."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from steptally.rows import Stall, Step

STALLS = "sampling the weights"
#: The elements of a half-precision matrix that are compared from one look to the next.
ELEMENTS = 128
#: A prime above any side of a matrix, so that the elements spread over its rows and columns.
STRIDE = 1_000_000_007
#: Until this step, rows are held back for a gradient that is merely late.
EARLY_STEPS = 64
#: Layers that start at zero pass no gradient back at first. By this update they all do.
SETTLED = 4

_LEAST_UPDATES = 8
_LEAST_ROUTED_UPDATES = 128  #: where some layers are used only now and then
_LEAST_DRIVEN = 8
_STUCK_SHARE = 0.25
_NAMES = 20


def is_sampled_update(update: int) -> bool:
    """Say whether weights are compared at this update: the 4th, 8th, 16th and so on."""
    return update >= SETTLED and update.bit_count() == 1


class Tensor(NamedTuple):
    name: str
    size: int  #: over all ranks
    dtype: str


class Motion(NamedTuple):
    """How many of a half-precision matrix's sampled elements changed between two samples."""

    driven: int  #: those that had a gradient
    moved: int  #: those of them that changed


class WeightSample(NamedTuple):
    """What one look showed of one optimizer's tensors."""

    updates: int  #: that it has made in this attempt
    cleared: Collection[Tensor] = ()  #: they have had a gradient, or that cannot be told
    starved: Collection[Tensor] = ()  #: they have had none so far
    motions: Mapping[Tensor, Motion] | None = None
    routed: bool = False  #: different tensors get a gradient in different updates


#: Reads what was fetched from the device. It is called once the device has finished the step.
PendingSample = Callable[[], WeightSample]


class StalledWeights:
    """An adapter stops looking at the gradients of `cleared`, and at the values of `moving`."""

    def __init__(self) -> None:
        self.cleared: set[Tensor] = set()
        self.moving: set[Tensor] = set()
        self.needs_steps = True
        self._starved: dict[Tensor, int] = {}  # for how many updates
        self._unproven: set[Tensor] = set()
        self._stuck: dict[Tensor, tuple[Motion, int]] = {}
        self._needed = _LEAST_UPDATES
        self._steps = self._live_steps = self._last_step = 0
        self._peak_rates: dict[str, float] = {}
        self._at_full_rate = False
        self._told: dict[str, Collection[Tensor]] = {}

    def add(self, step: Step, looks: Sequence[PendingSample]) -> list[Stall]:
        """Return the rows that have changed. Call it with samples, or while it `needs_steps`."""
        self._steps, self._last_step = self._steps + 1, step.step
        self._follow_rates(step.learning_rates or {})
        for look in looks:
            self._see(look())
        self.needs_steps = bool(self._starved or self._unproven or self._steps < EARLY_STEPS)
        is_due = self._steps == EARLY_STEPS or (looks and self._steps > EARLY_STEPS)
        return self._news() if is_due else []

    def close(self, looks: Sequence[PendingSample]) -> list[Stall]:
        for look in looks:
            self._see(look())
        return self._news()

    def _follow_rates(self, rates: Mapping[str, float]) -> None:
        """Follow the learning rates, so that weights are not judged while those are low.

        At a rate of zero a zero layer stays zero, and in a warm-up any update is too small.
        """
        peaks = self._peak_rates
        self._live_steps += not rates or any(rates.values())
        self._at_full_rate = bool(rates) and all(
            0 < rate <= peaks.get(group, 0) for group, rate in rates.items()
        )
        peaks.update({group: max(rate, peaks.get(group, 0)) for group, rate in rates.items()})

    def _see(self, sight: WeightSample) -> None:
        woken = [tensor for tensor in sight.cleared if self._starved.pop(tensor, None) is not None]
        if sight.routed or (woken and sight.updates > SETTLED):
            self._needed = max(self._needed, _LEAST_ROUTED_UPDATES, 2 * sight.updates)
        self.cleared.update(sight.cleared)
        for tensor in sight.starved:
            if tensor not in self.cleared:
                self._starved[tensor] = min(sight.updates, self._live_steps)
        if sight.motions:
            self._judge(sight.motions, sight.updates)

    def _judge(self, motions: Mapping[Tensor, Motion], updates: int) -> None:
        """Judge by most of the weights. An embedding counts for its share that had a gradient."""
        bulk = {t: t.size * m.driven for t, m in motions.items() if m.driven >= _LEAST_DRIVEN}
        stuck = [t for t in bulk if motions[t].moved < _STUCK_SHARE * motions[t].driven]
        if 2 * sum(bulk[tensor] for tensor in stuck) < sum(bulk.values()):
            self.moving.update(motions)
            self._unproven.difference_update(motions)
            self._stuck = {t: seen for t, seen in self._stuck.items() if t not in motions}
            return
        self._unproven.update(motions)
        if self._at_full_rate:
            self._stuck.update({tensor: (motions[tensor], updates) for tensor in stuck})

    def _news(self) -> list[Stall]:
        rows = []
        starved = {t: updates for t, updates in self._starved.items() if updates >= self._needed}
        if self._is_news("no_gradient", starved):
            steps = min(starved.values(), default=self._steps)
            rows.append(Stall("no_gradient", self._last_step, steps, *_extent(starved)))
        if self._is_news("rounding", stuck := self._stuck):
            steps = min((updates for _, updates in stuck.values()), default=self._steps)
            row = Stall("rounding", self._last_step, steps, *_extent(stuck))
            if stuck:
                moved = sum(t.size * m.moved / m.driven for t, (m, _) in stuck.items())
                dtype = max(stuck, key=lambda tensor: tensor.size).dtype
                row = row._replace(dtype=dtype, moved=moved / row.weights)
            rows.append(row)
        return rows

    def _is_news(self, cause: str, tensors: Iterable[Tensor]) -> bool:
        told, self._told[cause] = self._told.get(cause, set()), set(tensors)
        return told != self._told[cause]


def _extent(tensors: Collection[Tensor]) -> tuple[int, int, tuple[str, ...]]:
    names = tuple(tensor.name for tensor in tensors)
    return sum(tensor.size for tensor in tensors), len(names), names[:_NAMES]
