"""Shows our metrics to a Trainer's checkpoints, early stopping and schedulers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from steptally import names
from steptally.adapters.lightning import private
from steptally.callbacks.guard import Guard
from steptally.loggers.console import write_lines

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Monitors:
    """Puts our metrics in this rank's `trainer.callback_metrics`."""

    NAME = "callback_metrics"

    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._held: dict[str, torch.Tensor] = {}

    def monitored(self) -> list[str]:
        """Return the bare names of our metrics that a callback or a scheduler watches."""
        watchers = [*private.callbacks(self._trainer), *self._trainer.lr_scheduler_configs]
        keys = [str(getattr(watcher, "monitor", "")) for watcher in watchers]
        return [key.removeprefix(names.PREFIX) for key in keys if key.startswith(names.PREFIX)]

    def hold_places(self) -> None:
        """Give each of our metrics that a checkpoint monitors a NaN, until it has a value.

        A ModelCheckpoint that misses its key skips a collective. If that happened on one rank
        only, as where its measuring has failed, the others would wait for ever.
        """
        shown = self._guard.call(self.NAME, private.callback_metrics, self._trainer)
        for callback in self._trainer.checkpoint_callbacks if shown is not None else ():
            if (key := str(getattr(callback, "monitor", ""))).startswith(names.PREFIX):
                self._held[key] = torch.tensor(math.nan, dtype=torch.float64, device="cpu")
        if shown is not None:
            shown.update(self._held)

    def release_places(self) -> None:
        held, self._held = self._held, {}
        for key, placeholder in held.items():
            if (shown := private.callback_metrics(self._trainer)).get(key) is placeholder:
                del shown[key]
                self._guard.warn(f"a checkpoint monitors {key}, which this process never measured.")

    def show(self, metrics: Mapping[str, float]) -> None:
        """Show them in float64, where `self.log` would round a parameter count to float32."""
        values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
        keys = [names.PREFIX + name for name in metrics]
        private.callback_metrics(self._trainer).update(zip(keys, values.unbind(), strict=True))


def write_above_bar(trainer: Trainer, text: str) -> None:
    tqdm_bar = private.open_tqdm_bar(trainer)
    if tqdm_bar is None:  # a Rich bar redirects standard output by itself
        write_lines(text)
    else:
        tqdm_bar.write(text)
