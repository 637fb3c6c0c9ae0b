"""Where a Trainer's numbers go: its loggers, its monitors, the terminal and the run record."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from steptally import loggers, names
from steptally.adapters.lightning import private
from steptally.callbacks.guard import Guard
from steptally.callbacks.ledger import RECORD, Ledger, Logger
from steptally.callbacks.options import Options
from steptally.callbacks.tables import parameter_table, summary_table
from steptally.counts import ParamCount
from steptally.loggers.console import write_lines
from steptally.record import RecordWriter, new_run_id

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

#: Not "steptally": the log folder may be the script's own, where that name could be imported.
_RUNS = "steptally-runs"


class Outputs:
    def __init__(self, trainer: Trainer, options: Options, guard: Guard) -> None:
        self._trainer = trainer
        self._options = options
        self._guard = guard
        # Both are broadcasts, so every rank makes them here, before anything can fail on one.
        self.run: str = trainer.strategy.broadcast(new_run_id())
        self._log_dir = trainer.log_dir or trainer.default_root_dir
        self.attempt = 0
        self._folder: str | None = None
        self._counted = False
        self._warned_unoptimized = False

    def open_record(self) -> RecordWriter | None:
        self.attempt += 1
        out = self._options.out
        if out is False or (out is None and private.argument(self._trainer, "fast_dev_run")):
            return None
        record = self._guard.call(RECORD, self._open, None if out is True else out)
        if record is not None:
            self._folder, self.attempt = str(record.folder), record.attempt
        return record

    def _open(self, out: str | os.PathLike[str] | None) -> RecordWriter:
        trainer = self._trainer
        if out is None and "://" in str(self._log_dir):
            raise OSError(f"the log folder {self._log_dir} is not local. Pass a local out=.")
        setup = {
            "framework": type(trainer.fit_loop).__module__.partition(".loops")[0],
            "torch": str(torch.__version__),
            "device": str(trainer.strategy.root_device),
            "strategy": type(trainer.strategy).__name__,
            "precision": str(trainer.precision),
            "sync": self._options.sync,
            "budget": self._options.budget and str(self._options.budget),
        }
        return RecordWriter(
            Path(self._log_dir, _RUNS, self.run) if out is None else out,
            self.run,
            attempt=self.attempt,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            setup=setup,
        )

    def loggers(self) -> dict[str, Logger]:
        """Every rank feeds its own monitors, and rank 0 the loggers too."""
        connected: dict[str, Logger] = {
            "callback_metrics": lambda report: self.show(report.metrics)
        }
        if self._trainer.is_global_zero:
            connected |= loggers.connect([*self._trainer.loggers, *self._own_loggers()], self._say)
        return connected

    def _own_loggers(self) -> list[Any]:
        theirs = {id(logger) for logger in self._trainer.loggers}
        return [logger for logger in self._options.loggers if id(logger) not in theirs]

    def close_loggers(self, completed: bool) -> None:
        """The Trainer finalizes its own loggers, and knows nothing of those in `loggers=`."""
        for logger in self._own_loggers():
            if self._trainer.is_global_zero and hasattr(logger, "finalize"):
                status = "success" if completed else "failed"
                self._guard.call(f"closing {type(logger).__name__}", logger.finalize, status)

    def monitored(self) -> list[str]:
        """The bare names of our metrics that a callback or a scheduler watches."""
        watchers = [*private.callbacks(self._trainer), *self._trainer.lr_scheduler_configs]
        keys = [str(getattr(watcher, "monitor", "")) for watcher in watchers]
        return [key.removeprefix(names.PREFIX) for key in keys if key.startswith(names.PREFIX)]

    def show(self, metrics: Mapping[str, float]) -> None:
        """In float64, where `self.log` would round a parameter count to float32."""
        values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
        shown = private.callback_metrics(self._trainer)
        for name, value in zip(metrics, values.unbind(), strict=True):
            shown[names.PREFIX + name] = value

    def print_count(self, count: ParamCount) -> None:
        warning = count.unoptimized_warning()
        if warning is not None and not self._warned_unoptimized:
            self._warned_unoptimized = True
            (self._guard.warn if self._trainer.is_global_zero else self._guard.note)(warning)
        title = "parameters have changed" if self._counted else "parameters"
        self._counted = True
        if self._options.verbose:
            self._say(parameter_table(count, title))

    def print_summary(self, ledger: Ledger) -> None:
        if self._options.verbose and self._trainer.is_global_zero:
            write_lines(summary_table(ledger.summary(), self._folder))

    def _say(self, text: str) -> None:
        if not self._trainer.is_global_zero:
            return
        tqdm_bar = private.open_tqdm_bar(self._trainer)
        if tqdm_bar is None:  # a Rich bar redirects standard output by itself
            write_lines(text)
        else:
            tqdm_bar.write(text)
