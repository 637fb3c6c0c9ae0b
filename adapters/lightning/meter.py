"""The measuring half of one fit: Lightning's moments in, recorder calls out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from steptally.adapters.lightning import private
from steptally.adapters.lightning.flops import TrainerFlops
from steptally.adapters.lightning.hooks import Phases, watch_pauses
from steptally.adapters.lightning.monitors import TrainerOutputs
from steptally.adapters.patches import Patches
from steptally.adapters.torch.backend import TorchProbe
from steptally.adapters.torch.distributed import is_sharded
from steptally.adapters.torch.params.stalled_weights import WeightSampler
from steptally.adapters.torch.timing.clocks import clock_for
from steptally.adapters.torch.timing.profilers import profiler_for
from steptally.callbacks.backend import Clock
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.guard import COUNTING, FLOPS, TIMING, Guard
from steptally.callbacks.options import Options, Part
from steptally.callbacks.recorder import Recorder
from steptally.position import BatchSize
from steptally.rows import Start

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def training_device(trainer: Trainer) -> torch.device:
    """The Trainer's device, unless the module has put itself on an accelerator."""
    device = trainer.strategy.root_device
    first = next(trainer.lightning_module.parameters(), None)
    return first.device if device.type == "cpu" and first is not None else device


class ValidationTrial:
    """Times the sanity check's last batch, so that `eta` has a figure before any validation."""

    def __init__(self) -> None:
        self._last_mark: Any = None
        self._batch_time: float | None = None

    def tick(self, trainer: Trainer) -> None:
        clock = clock_for(training_device(trainer))
        mark = clock.mark()
        clock.wait(mark)
        if self._last_mark is not None:
            self._batch_time = clock.elapsed(self._last_mark, mark)
        self._last_mark = mark

    def validation_time(self, trainer: Trainer) -> float | None:
        batches = sum(trainer.num_val_batches)
        if self._batch_time is None or batches == float("inf"):
            return None
        return self._batch_time * batches


class Meter:
    def __init__(
        self, trainer: Trainer, options: Options, parts: Part, guard: Guard, outputs: TrainerOutputs
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._guard = guard
        self._outputs = outputs
        self._patches = Patches()
        self._automatic = trainer.lightning_module.automatic_optimization
        self._gradient_norm = options.gradient_norm
        # With the strategy's wrapper, which under FSDP1 alone knows the sizes of the weights.
        model = trainer.lightning_module if trainer.model is None else trainer.model
        if self._gradient_norm and is_sharded(model):
            self._gradient_norm = False
            guard.note("gradient_norm is absent: the norm of sharded gradients needs a collective.")
        self._rates = Part.TRAINING in parts
        self._takes_turns = Part.WEIGHTS in parts and len(trainer.optimizers) > 1
        self._monitored = outputs.monitored()
        self._phases: Phases | None = None
        self._flops: TrainerFlops | None = None
        self._device = device = training_device(trainer)
        self._probe = TorchProbe(model, lambda: trainer.optimizers, device)
        clock: Clock | None = None
        if parts & ~Part.WEIGHTS:
            clock = guard.call(TIMING, clock_for, device)
        # Under manual optimization the loggers' x-axis counts batches, not steps.
        axis_per_step = 1 if self._automatic else options.accumulate or 1
        log_every = options.log_every and options.log_every * axis_per_step
        self.aggregator = outputs.open_ledger(parts, device)
        self.recorder = Recorder(
            self.aggregator,
            clock,
            self._probe,
            sync=options.sync,
            log_every=log_every or private.argument(trainer, "log_every_n_steps"),
            phases=Part.TIME in parts,
            on_count=outputs.print_count,
        )
        self._sampler = WeightSampler(model, self.recorder, self._probe.to_host)

    def start(self, start: Start) -> None:
        trainer, recorder = self._trainer, self.recorder
        profiler = partial(profiler_for, self._device)
        recorder.window = self._outputs.open_window(recorder, start.step, profiler)
        if Part.FLOPS in self.aggregator.parts:
            self._flops = self._guard.call(
                FLOPS, TrainerFlops, trainer, self._device, self._options, self._patches, recorder
            )
        try:
            watch_pauses(trainer, self._patches, recorder)
            if Part.TIME in self.aggregator.parts:
                self._phases = Phases(trainer, self._patches, recorder)
        except Exception as error:
            self._guard.fail(TIMING, error)
        recorder.start(start, private.logger_axis(trainer))

    def compiled(self) -> None:
        if self._trainer.training:
            self.recorder.compiled()
        if self._flops is not None:
            self._flops.compiled()

    def start_batch(self, batch: Any) -> None:
        if self._flops is not None:
            self._guard.call(FLOPS, self._flops.start_batch, batch)
        if self._rates and not self._automatic:  # a bare optimizer calls no hook
            self._guard.call("reading learning rates", self._probe.read_rates)

    def before_update(self, optimizer: Optimizer) -> None:
        call = self._guard.call
        if self._rates:
            call("reading learning rates", self._probe.read_rates, optimizer)
        if self._takes_turns:
            call(COUNTING, self._probe.watch_flags, optimizer)
        if self._gradient_norm:
            scaler = getattr(self._trainer.precision_plugin, "scaler", None)
            call("gradient_norm", self._probe.read_gradients, optimizer, scaler)
        self._sampler.before_update(optimizer)

    def end_batch(self, size: BatchSize, outputs: Any) -> None:
        if self._phases is not None:
            self._phases.end_batch()
        if self._flops is not None:
            self._guard.call(FLOPS, self._flops.end_batch)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided the loss by the accumulation, also in a short last step.
        self.recorder.batch(size, loss, self._trainer.accumulate_grad_batches)

    def end_step(self, standing: StepProgress, validations_left: int | None) -> None:
        flops = self._flops.end_step() if self._flops else None
        axis = private.logger_axis(self._trainer)
        self.recorder.end_step(standing, axis, validations_left, flops)
        if self._monitored:
            self.recorder.collect()
            self._guard.call("callback_metrics", self._show, self._monitored)

    def before_monitors(self) -> None:
        """Validation or an epoch is ending. A monitor must find its key, logged yet or not."""
        self.recorder.collect(wait=bool(self._monitored))
        self._guard.call("callback_metrics", self._show, None)

    def _show(self, only: list[str] | None) -> None:
        metrics = self.aggregator.metrics(whole_run=False)
        self._outputs.show({k: v for k, v in metrics.items() if only is None or k in only})

    def close(self, completed: bool) -> None:
        try:
            self.recorder.close(completed)
        finally:
            self._patches.undo()
            self._outputs.close_loggers(completed)
