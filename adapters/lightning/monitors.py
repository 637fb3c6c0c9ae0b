"""What a Trainer adds to the outputs: its log folder, its loggers, its monitors and its bar."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from steptally import names
from steptally.adapters.lightning import private
from steptally.adapters.outputs import Outputs
from steptally.adapters.torch.run_setup import describe
from steptally.callbacks.aggregator import Aggregator, Logger
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Options, Part
from steptally.callbacks.rank_store import RankStore
from steptally.loggers.console import write_lines

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerOutputs(Outputs):
    def __init__(
        self, trainer: Trainer, options: Options, guard: Guard, rank_store: RankStore
    ) -> None:
        self._trainer = trainer
        self._held: dict[str, torch.Tensor] = {}
        self._rank_store = rank_store
        self._fresh_run = rank_store.run_id()  #: a checkpoint may bring another
        super().__init__(
            options,
            guard,
            self._fresh_run,
            log_dir="" if rank_store.rank else self._common_folder(private.log_dir(trainer)),
            rank=rank_store.rank,
            world_size=rank_store.size,
            say=self._write_above_bar,
        )

    def _common_folder(self, mine: str) -> str:
        return self._rank_store.first(f"log folder of {self._fresh_run}", mine)

    def start(self) -> None:
        """Training starts. Lightning has had a barrier, so each rank's `setup` is done."""
        self._rank_store.retire(self._fresh_run)
        if self._rank_store.rank != 0:  # a logger knows its folder on rank 0 only
            self._log_dir = self._common_folder(str(self._trainer.default_root_dir))
        if self._rank_store.size > 1:
            self._hold_places()

    def _setup(self, device: torch.device) -> dict[str, Any]:
        trainer = self._trainer
        framework = type(trainer.fit_loop).__module__.partition(".loops")[0]
        return {
            **describe(framework, trainer.lightning_module, trainer.optimizers, device),
            "strategy": type(trainer.strategy).__name__,
            "precision": str(trainer.precision),
        }

    def open_ledger(self, parts: Part, device: torch.device) -> Aggregator:
        trainer = self._trainer
        record = self.open_record(
            lambda: self._setup(device), by_default=not private.argument(trainer, "fast_dev_run")
        )
        # Every rank feeds its own monitors.
        monitors: dict[str, Logger] = {"callback_metrics": lambda report: self.show(report.metrics)}
        return Aggregator(parts, self._guard, record, monitors | self.open_loggers(trainer.loggers))

    def monitored(self) -> list[str]:
        """The bare names of our metrics that a callback or a scheduler watches."""
        watchers = [*private.callbacks(self._trainer), *self._trainer.lr_scheduler_configs]
        keys = [str(getattr(watcher, "monitor", "")) for watcher in watchers]
        return [key.removeprefix(names.PREFIX) for key in keys if key.startswith(names.PREFIX)]

    def _hold_places(self) -> None:
        """Give each of our metrics that a checkpoint monitors a NaN, until it has a value.

        A ModelCheckpoint that misses its key skips a collective. If that happened on one rank
        only, as where its measuring has failed, the others would wait for ever.
        """
        for callback in self._trainer.checkpoint_callbacks:
            if (key := str(getattr(callback, "monitor", ""))).startswith(names.PREFIX):
                self._held[key] = torch.tensor(math.nan, dtype=torch.float64, device="cpu")
        private.callback_metrics(self._trainer).update(self._held)

    def release_places(self) -> None:
        shown, held, self._held = private.callback_metrics(self._trainer), self._held, {}
        for key, placeholder in held.items():
            if shown.get(key) is placeholder:
                del shown[key]
                self._guard.warn(f"a checkpoint monitors {key}, which this process never measured.")

    def show(self, metrics: Mapping[str, float]) -> None:
        """In float64, where `self.log` would round a parameter count to float32."""
        values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
        shown = private.callback_metrics(self._trainer)
        for name, value in zip(metrics, values.unbind(), strict=True):
            shown[names.PREFIX + name] = value

    def _write_above_bar(self, text: str) -> None:
        tqdm_bar = private.open_tqdm_bar(self._trainer)
        if tqdm_bar is None:  # a Rich bar redirects standard output by itself
            write_lines(text)
        else:
            tqdm_bar.write(text)
