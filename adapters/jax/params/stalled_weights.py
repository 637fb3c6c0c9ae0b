"""Looks at the weights and the optimizer's state that the first steps return.

Gradients stay inside a jitted step. But a moment such as Adam's stays zero until one arrives, and
without moments the weights themselves stay as they were.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from steptally.adapters.jax.models import Model, Trained
from steptally.adapters.jax.params import weight_fingerprints
from steptally.adapters.jax.params.count import GroupCounts
from steptally.adapters.jax.params.locate_state import Place, leaves_of, place_in, slots_of
from steptally.adapters.jax.params.optimizers import TransformInfo
from steptally.adapters.jax.params.weight_fingerprints import Fingerprint
from steptally.callbacks.params import stalled_weights
from steptally.callbacks.params.stalled_weights import (
    Motion,
    PendingSample,
    StalledWeights,
    Tensor,
    WeightSample,
)
from steptally.flops import dtype_name

Fingerprints = list[Fingerprint | None]


class _Leaf(NamedTuple):
    position: int  #: among the parameters
    tensor: Tensor
    is_matrix: bool
    is_half: bool
    rate: tuple[int, ...]  #: the same for leaves that share a learning rate
    slots: dict[Any, int]  #: for each part of the state with its shape, the index in the state


class WeightSampler:
    """Samples the weights to see if they train. The script can still donate or drop its state."""

    def __init__(
        self,
        judge: StalledWeights,
        model: Model,
        group_counts: GroupCounts,
        tx_infos: Sequence[TransformInfo | None],
    ) -> None:
        self._watches = [
            _Watch(judge, trained, _trainable(trained, group_counts, i), tx_info)
            for i, (trained, tx_info) in enumerate(zip(model.trained, tx_infos, strict=True))
        ]
        self._steps = self._looked_at = 0

    def _is_due(self, step: int) -> bool:
        return step == 1 or stalled_weights.is_sampled_update(step)

    def called(self, outputs: Any, places: dict[object, Place | None]) -> None:
        """Take a call's results. `places` caches where that function returns the weights."""
        # Any early step may be the last, and is then looked at as the run closes.
        if self._steps < stalled_weights.EARLY_STEPS or self._is_due(self._steps + 1):
            for watch in self._watches:
                if watch not in places:
                    places[watch] = place_in(outputs, watch.trained)
                watch.keep(leaves_of(watch.trained, outputs, places[watch]), self._steps + 1)
                if self._steps == 0:
                    watch.rehearse()

    def end_step(self, follow: Callable[[Any], None]) -> list[PendingSample]:
        self._steps += 1
        self._watches = [watch for watch in self._watches if not watch.is_done]
        return self._looks(follow, False) if self._is_due(self._steps) else []

    def close(self, follow: Callable[[Any], None]) -> list[PendingSample]:
        return self._looks(follow, True) if self._steps > self._looked_at else []

    @property
    def is_done(self) -> bool:
        return not self._watches

    def _looks(self, follow: Callable[[Any], None], is_last: bool) -> list[PendingSample]:
        self._looked_at = self._steps
        looks = [watch.look(self._steps, follow, is_last) for watch in self._watches]
        return [look for look in looks if look is not None]


def _trainable(trained: Trained, group_counts: GroupCounts, optimizer: int) -> list[_Leaf]:
    if trained.gradients is not trained.params:  # Lookahead keeps two copies
        return []
    groups = [group for group in group_counts.groups.values() if group.optimizer == optimizer]
    rates = {weight.key: how.factors for group in groups for weight, how in group.members}
    prefix = f"{trained.name}." if trained.name else ""
    described = zip(
        trained.weights, jax.tree.leaves(trained.params), slots_of(trained), strict=True
    )
    return [
        _Leaf(
            index,
            Tensor(prefix + weight.path, weight.size, dtype_name(shape.dtype)),
            shape.ndim > 1,
            shape.dtype.itemsize < 4,
            rates[weight.key],
            slots,
        )
        for index, (weight, shape, slots) in enumerate(described)
        if weight
        and weight.key in rates
        and weight.size
        and weight_fingerprints.can_print(shape.dtype)
    ]


class _Watch:
    """Watches one transformation's leaves until each is known to train or not."""

    def __init__(
        self,
        judge: StalledWeights,
        trained: Trained,
        leaves: list[_Leaf],
        tx_info: TransformInfo | None,
    ) -> None:
        self.trained = trained
        self._judge = judge
        self._leaves = leaves
        self._doubted = {leaf.tensor for leaf in leaves}
        self._compared: set[Tensor] = set()
        # A stage that is not optax's own may keep a master copy, or the rounding errors.
        self._is_plain = tx_info is not None and not tx_info.has_foreign_stage
        self._kept: tuple[int, list[Any], list[Any]] | None = None
        self._has_rehearsed = False
        self._first: dict[Tensor, Fingerprint] = {}
        self._latest: dict[Tensor, Fingerprint] = {}
        #: The parts of the state that gather gradients. An accumulator is empty after each step.
        self._telling: set[Any] = set()

    @property
    def is_done(self) -> bool:
        return self._doubted <= self._judge.cleared and self._compared <= self._judge.moving

    def keep(self, leaves: tuple[list[Any], list[Any]] | None, step: int) -> None:
        if leaves is not None:
            params, state = ([_weakly(leaf) for leaf in part] for part in leaves)
            self._kept = step, params, state

    def rehearse(self) -> None:
        """Compile the sampling in the step's first call, which a script's stopwatch leaves out."""
        if not self._has_rehearsed and self._leaves:
            self._has_rehearsed = self._take(1, lambda numbers: None) is not None

    def look(self, step: int, follow: Callable[[Any], None], is_last: bool) -> PendingSample | None:
        if (read := self._take(step, follow)) is None:
            return None
        return functools.partial(
            self._read, read, step, step > stalled_weights.SETTLED and not is_last
        )

    def _take(self, step: int, follow: Callable[[Any], None]) -> Callable[[], Fingerprints] | None:
        if self._kept is None or self._kept[0] != step:
            return None
        _, params, state = self._kept
        arrays = [
            [params[leaf.position](), *(state[index]() for index in leaf.slots.values())]
            for leaf in self._leaves
        ]
        if not all(array is not None and not array.is_deleted() for row in arrays for array in row):
            return None
        sampled = [leaf.is_half and leaf.is_matrix and self._is_plain for leaf in self._leaves]
        return weight_fingerprints.take(arrays, sampled, follow)

    def _read(self, read: Callable[[], Fingerprints], step: int, compares: bool) -> WeightSample:
        pairs = list(zip(self._leaves, read(), strict=True))
        seen = [(leaf, now) for leaf, now in pairs if now is not None]
        for leaf, now in seen:
            self._first.setdefault(leaf.tensor, now)
            self._telling.update(part for part, fed in zip(leaf.slots, now.fed, strict=True) if fed)
        changed = [leaf for leaf, now in seen if now.digest != self._first[leaf.tensor].digest]
        verdicts: dict[Tensor, bool | None] = {leaf.tensor: True for leaf, _ in pairs}
        # A matrix that moves shows that its learning rate is high enough to move another.
        live_rates = {leaf.rate for leaf in changed if leaf.is_matrix}
        moved = {leaf.tensor for leaf in changed}
        for leaf, now in seen:
            verdicts[leaf.tensor] = self._is_fed(leaf, now, leaf.tensor in moved, live_rates)
        motions = {
            leaf.tensor: self._motion(leaf, now, bool(changed))
            for leaf, now in seen
            if now.values is not None
        }
        self._latest = {leaf.tensor: now for leaf, now in seen}
        cleared = [tensor for tensor, fed in verdicts.items() if fed]
        self._doubted = verdicts.keys() - cleared
        self._compared = set(motions)
        starved = [tensor for tensor, fed in verdicts.items() if fed is False]
        compares = compares and not self._judge.moving.issuperset(motions)
        return WeightSample(step, cleared, starved, motions if compares else None)

    def _is_fed(
        self, leaf: _Leaf, now: Fingerprint, moved: bool, live_rates: set[Any]
    ) -> bool | None:
        """Say whether a leaf gets gradients: True if that can never be told, None if not yet."""
        if any(now.fed) or now.size < leaf.tensor.size:  # one shard says nothing of the others
            return True
        if not self._telling.isdisjoint(leaf.slots):
            return False
        shows_any_update = now.digest == 0 or (leaf.is_matrix and not leaf.is_half)
        if moved or not shows_any_update:
            return True
        return False if leaf.rate in live_rates else None

    def _motion(self, leaf: _Leaf, now: Fingerprint, is_training: bool) -> Motion:
        before = self._latest.get(leaf.tensor)
        if before is None or not is_training:
            return Motion(0, 0)
        changed = now.values != before.values
        if now.driven is not None and not self._telling.isdisjoint(leaf.slots):
            return Motion(int(now.driven.sum()), int(np.sum(changed & now.driven)))
        # Which elements had a gradient is unknown, as in an embedding. But if updates round
        # away, none of the large elements changes, anywhere in the matrix.
        is_stuck = now.large_digest == before.large_digest
        return Motion(
            stalled_weights.ELEMENTS, int(np.sum(changed)) if is_stuck else stalled_weights.ELEMENTS
        )


def _weakly(leaf: Any) -> Callable[[], Any]:
    return weakref.ref(leaf) if isinstance(leaf, jax.Array) else lambda: None
