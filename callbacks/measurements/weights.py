"""total_weights, frozen_weights and weights/<group>."""

from __future__ import annotations

from collections.abc import Sequence

from steptally import names
from steptally.counts import ParamCount
from steptally.rows import Row, Step


class Weights:
    """Reports the latest count."""

    def __init__(self) -> None:
        self._metrics: dict[str, float] = {}

    def add(self, row: Row) -> None:
        if isinstance(row, ParamCount):
            self._metrics = {
                names.TOTAL_WEIGHTS: row.trainable,
                names.FROZEN_WEIGHTS: row.frozen,
                **{names.GROUP_WEIGHTS + group: size for group, size in row.groups.items()},
            }

    def add_steps(self, steps: Sequence[Step], ordinary: Sequence[Step]) -> None:
        pass

    def metrics(self, whole_run: bool) -> dict[str, float]:
        return self._metrics

    def next_window(self) -> None:
        pass

    def notes(self) -> list[str]:
        return []
