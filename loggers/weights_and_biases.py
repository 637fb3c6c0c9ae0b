"""Metrics in a Weights & Biases run, beside the script's own."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steptally.loggers.base import Writer, prefixed, require
from steptally.names import PREFIX
from steptally.rows import LogEntry

AXIS = f"{PREFIX}step"
_MOST_HELD = 32


@dataclass(frozen=True)
class WandB:
    """Logs to `run`; by default to the active one, or else to a new one, which it finishes."""

    run: Any = None

    def __post_init__(self) -> None:
        require("wandb", "wandb")

    def open_writer(self, folder: Path) -> Writer:
        import wandb

        theirs = self.run or wandb.run
        history = _History(theirs or wandb.init(), ours=theirs is None)
        return Writer(history.write, history.close)


class _History:
    """Writes to a run's history without disturbing the script's own `wandb.log` calls.

    W&B has one row counter, and discards what a script logs with a `step=` behind it. So our values
    have an axis of their own, and we advance the counter only while it is behind the training step.
    Otherwise they join the script's current row, one entry to a row.
    """

    def __init__(self, run: Any, ours: bool) -> None:
        self._run = run
        self._ours = ours
        self._held: deque[LogEntry] = deque()
        self._joined: int | None = None
        run.define_metric(AXIS, hidden=True)
        run.define_metric(f"{PREFIX}*", step_metric=AXIS)

    def write(self, entry: LogEntry) -> None:
        self._held.append(entry)
        while self._held:
            row = self._run.step
            may_move = row < entry.axis or len(self._held) > _MOST_HELD
            if row == self._joined and not may_move:
                return
            self._log_oldest(row, commit=may_move)

    def _log_oldest(self, row: int, commit: bool) -> None:
        if row == self._joined:
            self._run.log({}, commit=True)
            self._joined = None
        else:
            entry = self._held.popleft()
            self._run.log({**prefixed(entry), AXIS: entry.axis}, commit=commit)
            # Asked again, since the script may have moved on in the meantime.
            self._joined = None if commit else self._run.step

    def close(self, completed: bool) -> None:
        while self._held:
            self._log_oldest(self._run.step, commit=False)
        if self._ours:
            self._run.finish(exit_code=0 if completed else 1)
