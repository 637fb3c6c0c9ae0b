"""Puts the FLOP counter around the parts of a Trainer's step in which the model runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from steptally.adapters.lightning import private
from steptally.adapters.patches import Patches
from steptally.adapters.torch.flops.batch_flops import BatchFlops
from steptally.adapters.torch.flops.hardware import TorchHardware, weights_dtype
from steptally.callbacks.flops.step_flops import FlopMeter
from steptally.callbacks.guard import FLOPS, FOLLOWING, MEASURING
from steptally.callbacks.options import Options
from steptally.callbacks.recorder import Recorder
from steptally.flops import Flops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class TrainerFlops:
    def __init__(
        self,
        trainer: Trainer,
        device: torch.device,
        options: Options,
        patches: Patches,
        recorder: Recorder,
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._guard = recorder.aggregator.guard
        self._meter = FlopMeter(
            options, recorder, lambda: TorchHardware(device, _usual_dtype(trainer))
        )
        module, strategy = trainer.lightning_module, trainer.strategy
        self._batch = BatchFlops(module, self._meter, self._may_count)
        # A frozen encoder often runs in `on_after_batch_transfer`, which may change the shapes.
        self._transfer = BatchFlops(module, self._meter, self._may_count)
        self._in_batch = False
        if not self._meter.needs_counts:
            return
        watched = partial(_watched, self._batch)
        patches.wrap(strategy, "training_step", watched)
        if module.automatic_optimization:  # otherwise it runs inside training_step
            patches.wrap(strategy, "backward", watched)
        if private.overrides(module, "on_train_batch_start"):
            patches.wrap(module, "on_train_batch_start", watched)
        holders = (module, private.argument(trainer, "datamodule"))
        if any(private.overrides(holder, "on_after_batch_transfer") for holder in holders):
            patches.wrap(strategy, "batch_to_device", self._move)

    def _may_count(self) -> bool:
        working = self._guard.failed.isdisjoint((FLOPS, MEASURING, FOLLOWING))
        return working and not self._recorder.is_profiling

    def _move(self, original: Callable[..., Any], /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_batch or not self._trainer.training:
            return original(batch, *args, **kwargs)
        self._guard.call(FLOPS, self._transfer.begin, batch)
        moved = _watched(self._transfer, original, batch, *args, **kwargs)
        self._guard.call(FLOPS, self._transfer.end)
        return moved

    def start_batch(self, batch: Any) -> None:
        self._in_batch = True
        self._batch.begin(batch)

    def compiled(self) -> None:
        self._batch.compiled()
        self._transfer.compiled()

    def end_batch(self) -> None:
        self._in_batch = False
        self._batch.end()

    def end_step(self) -> Flops | None:
        self._batch.table.end_step()
        self._transfer.table.end_step()
        return self._meter.end_step()


def _watched(flops: BatchFlops, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if flops.counter is None:
        return original(*args, **kwargs)
    with flops.watching():
        return original(*args, **kwargs)


def _usual_dtype(trainer: Trainer) -> torch.dtype:
    if (dtype := _AUTOCAST.get(str(trainer.precision))) is not None:
        return dtype
    return weights_dtype(trainer.lightning_module)
