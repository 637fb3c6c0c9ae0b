"""A tiny model under a Trainer with a CSV logger, and the callbacks that are compared on it."""

from __future__ import annotations

import logging
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ThroughputMonitor, Timer
from lightning.pytorch.loggers import CSVLogger

from overhead_runs.in_torch import tiny_loader, tiny_net
from overhead_runs.pace import Pace, checked
from steptally.adapters.lightning import Tally


class Tiny(lightning.LightningModule):
    def __init__(self, pace: Pace) -> None:
        super().__init__()
        self.net, self.pace = tiny_net(), pace

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.pace.step()
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def _fit(pace: Pace, *callbacks: Any, **options: Any) -> None:
    logging.disable(logging.WARNING)
    lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=CSVLogger("."),
        max_steps=pace.steps,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    ).fit(Tiny(pace), tiny_loader())


def _throughput_monitor() -> ThroughputMonitor:
    return ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0]))


def bare(pace: Pace) -> None:
    _fit(pace)


def empty_callback(pace: Pace) -> None:
    _fit(pace, lightning.Callback())


def throughput_monitor(pace: Pace) -> None:
    _fit(pace, _throughput_monitor())


def stock_set(pace: Pace) -> None:
    _fit(pace, _throughput_monitor(), Timer(), LearningRateMonitor(), profiler="simple")


def traceml(pace: Pace) -> None:
    """The callback alone: no aggregator, no patches of the loader, and its queues kept empty."""
    from traceml_ai.instrumentation import step_events
    from traceml_ai.integrations.lightning import TraceMLCallback

    timed = 0

    def empty_queues() -> None:
        nonlocal timed
        step_events.drain_step_memory_events()
        timed += len(step_events.drain_step_time_batches())

    pace.tidy = empty_queues
    _fit(pace, TraceMLCallback())
    empty_queues()
    if timed != pace.steps:
        raise RuntimeError(f"traceml-ai timed {timed} of {pace.steps} steps")


def tallied(pace: Pace) -> dict[str, Any]:
    _fit(pace, tally := Tally())
    return checked(tally.summary(), pace.steps)
