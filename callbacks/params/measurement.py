"""total_weights, frozen_weights and weights/<group>."""

from __future__ import annotations

from collections.abc import Sequence

from steptally import names
from steptally.counts import ParamCount
from steptally.rows import Row, Step


def weight_metrics(count: ParamCount) -> dict[str, float]:
    return {
        names.TOTAL_WEIGHTS: count.trainable,
        names.FROZEN_WEIGHTS: count.frozen,
        **{names.GROUP_WEIGHTS + group: size for group, size in count.groups.items()},
    }


class Weights:
    """Reports the latest count."""

    def __init__(self) -> None:
        self._metrics: dict[str, float] = {}

    def add(self, row: Row) -> None:
        if isinstance(row, ParamCount):
            self._metrics = weight_metrics(row)

    def add_steps(self, steps: Sequence[Step], ordinary: Sequence[Step]) -> None:
        pass

    def metrics(self, whole_run: bool) -> dict[str, float]:
        return self._metrics

    def next_window(self) -> None:
        pass

    def notes(self) -> list[str]:
        return []
