"""step_time, warmup_time, time/<phase>, goodput and recompilations."""

from __future__ import annotations

from steptally import names
from steptally.callbacks.measurements.base import MeanParts, Ratio, known, ordinary_time
from steptally.rows import Compilation, End, Row, Span, Step


class Timing:
    def __init__(self) -> None:
        self._step_time = Ratio()
        self._warmup_time: float | None = None
        self._warmup_logged = False
        self._wall_time = 0.0
        self._recompilations = 0
        self._phases = MeanParts()
        self._later_flags: set[str] = set()

    def add(self, row: Row) -> None:
        if isinstance(row, Step | Span | End) and row.end is not None:
            self._wall_time = max(self._wall_time, row.end)  # threads' rows are not in order
        if not isinstance(row, Step):
            self._recompilations += isinstance(row, Compilation) and row.cause is not None
            return
        if names.WARMUP in row.flags:
            self._warmup_time = row.time
        elif row.flags:
            self._later_flags.update(row.flags)
        if (seconds := ordinary_time(row)) is not None:
            self._step_time.add(seconds)
            self._phases.add(row.phases, row.user_phases)

    def metrics(self, whole_run: bool) -> dict[str, float]:
        metrics = {names.STEP_TIME: self._step_time.value(whole_run)}
        if whole_run or not self._warmup_logged:
            metrics[names.WARMUP_TIME] = self._warmup_time
        for phase, spent in self._phases.values(whole_run).items():
            metrics[names.PHASE_TIME + phase] = spent
        if self._step_time.bottom and self._wall_time:
            metrics[names.GOODPUT] = min(self._step_time.top / self._wall_time, 1.0)
        metrics[names.RECOMPILATIONS] = self._recompilations or None
        return known(metrics)

    def next_window(self) -> None:
        self._step_time.next_window()
        self._warmup_logged = True
        self._phases.next_window()

    def notes(self) -> list[str]:
        if self._warmup_time is not None and not self._step_time.bottom:
            if self._recompilations:
                return ["step_time is absent: each step after warm-up recompiled."]
            if self._later_flags:
                flags = " or ".join(sorted(self._later_flags))
                return [f"step_time is absent: each step after warm-up was flagged {flags}."]
            return ["step_time is absent: only the first step was timed, and that is warm-up."]
        return []
