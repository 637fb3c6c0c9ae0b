"""The measuring half of a torch run outside Lightning: batches in, recorder calls out."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steptally import names
from steptally.adapters.meter import Meter
from steptally.adapters.outputs import JobOutputs
from steptally.adapters.patches import Patches
from steptally.adapters.torch import distributed
from steptally.adapters.torch.backend import TorchProbe
from steptally.adapters.torch.flops.batch_flops import BatchFlops
from steptally.adapters.torch.flops.compiled_graphs import watch_compiler
from steptally.adapters.torch.flops.hardware import TorchHardware, weights_dtype
from steptally.adapters.torch.hooks import Phases
from steptally.adapters.torch.libraries import is_deepspeeds
from steptally.adapters.torch.params.gradient_norm import Norms
from steptally.adapters.torch.params.optimizers import Optimizers
from steptally.adapters.torch.params.stalled_weights import WeightSampler
from steptally.adapters.torch.private import Describe
from steptally.adapters.torch.run_setup import describe
from steptally.adapters.torch.timing.clocks import clock_for
from steptally.adapters.torch.timing.compilations import StepCompiles
from steptally.adapters.torch.timing.profilers import profiler_for
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.flops.step_flops import FlopMeter
from steptally.callbacks.guard import COMPILATIONS, COUNTING, FLOPS, MEASURING, TIMING, Guard
from steptally.callbacks.options import Options, Part
from steptally.callbacks.timing.profiling import Profiler
from steptally.capture import Capture
from steptally.position import BatchSize
from steptally.rows import Start

_RATES = "reading learning rates"
_NORM = "gradient_norm"


def device_of(model: torch.nn.Module) -> torch.device:
    """Where the model computes. Some of its weights may be offloaded, or all of a sharded one's."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.device.type not in ("cpu", "meta"):
            return tensor.device
    if torch.cuda.is_initialized() and distributed.is_sharded(model):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class TorchMeter(Meter):
    """Between `loaded` and `end_batch` come `begin_batch` and `leave_batch`, around its work."""

    def __init__(
        self,
        options: Options,
        guard: Guard,
        outputs: JobOutputs,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        framework: str = "torch",
        frameworks: Sequence[Any] = (),
        replicas: int | None = None,
    ) -> None:
        self._model = model
        self._device = device = device_of(model)
        self._optimizers = Optimizers(model, optimizers)
        self._probe = TorchProbe(model, self._optimizers, device)
        parts = Part.ALL
        if not optimizers:
            parts &= ~Part.WEIGHTS
            guard.note("total_weights is absent: the Tally has no optimizer.")

        def setup() -> dict[str, Any]:
            return {**describe(framework, model, optimizers, device), "replicas": replicas}

        clock = guard.call(TIMING, clock_for, device)
        super().__init__(options, guard, outputs, setup, clock, self._probe, parts, frameworks)
        self._patches = Patches()
        self._flops = FlopMeter(
            options, self.recorder, lambda: TorchHardware(device, weights_dtype(model))
        )
        self._batch = BatchFlops(model, self._flops, self._may_count)
        self._sampler = WeightSampler(model, self.recorder, self._probe.to_host)
        self._compiles = StepCompiles()
        self._norms: Norms | None = None
        self._phases: Phases | None = None
        self._in_batch = self._is_paused = self._ends_step = self._has_moved = False
        self._has_begun = self._has_read_rates = self._has_updated = False
        self._accounts_for_transfer = False

    def _profiler(self, capture: Capture, rank: int) -> Profiler:
        return profiler_for(self._device, capture, rank)

    def start(self, start: Start, thread: threading.Thread | None = None) -> None:
        call, recorder, patches = self._guard.call, self.recorder, self._patches
        if self._options.gradient_norm and distributed.is_sharded(self._model):
            self._guard.note(
                "gradient_norm is absent: each rank has only a shard of the gradients."
            )
        elif self._options.gradient_norm:
            self._norms = call(_NORM, Norms, self._probe, self._optimizers, patches)
        if undo := call("watching torch.compile", watch_compiler, self._compiled):
            patches.on_undo(undo)
        meeting = None
        if distributed.world_size() > 1:
            meeting = names.WAIT if distributed.steps_together(self._model) else names.BARRIER
        self._phases = Phases(
            recorder,
            patches,
            meeting,
            self._after_backward,
            self._before_update,
        )
        # torch's wrappers with a collective of their own hold the real optimizer under this name.
        self._phases.waits_after_update = any(hasattr(o, "optim") for o in self._optimizers())
        super().start(start, thread)

    def _may_count(self) -> bool:
        working = self._guard.failed.isdisjoint((FLOPS, MEASURING))
        return working and not self.recorder.is_profiling

    def _compiled(self, describe_frame: Describe) -> None:
        self._batch.compiled()
        if in_step := self._in_batch and not self._is_paused:
            self.recorder.compiled()
        self._guard.call(COMPILATIONS, self._compiles.add, describe_frame, in_step)

    def begin_batch(self, batch: Any, ends_step: bool) -> None:
        assert self._phases is not None
        if not self._has_begun:
            self._has_begun, self._has_moved = True, device_of(self._model) != self._device
            self.outputs.check_rank(distributed.rank_store(self._guard))
        if self._has_moved:
            self.recorder.untimed(
                "times are absent: the model moved to another device after the first phase or "
                "timer. Move it before you make the Tally."
            )
        if not self._has_read_rates:  # a GradScaler may skip the update
            self._guard.call(_RATES, self._probe.read_rates)
        self._in_batch, self._ends_step = True, ends_step
        self._phases.begin_batch()
        self._guard.call(FLOPS, self._batch.begin, batch)
        if self._batch.counter is not None:
            self._guard.call(FLOPS, self._batch.hold)

    def _after_backward(self) -> None:
        if self._norms is not None and self._ends_step:
            self._guard.call(_NORM, self._norms.take)

    def _before_update(self, stepped: Optimizer, has_closure: bool) -> None:
        call, optimizer = self._guard.call, self._optimizers.find(stepped)
        self._has_updated = True
        if optimizer is None:
            if not call(COUNTING, self._optimizers.adopt, stepped):
                return
            optimizer = stepped
            self.recorder.look_closely()
            self._probe.forget_rates()
            call(_RATES, self._probe.read_rates)
        # ZeRO shows its optimizer one group at a time, so its rates are read before each batch.
        self._has_read_rates = not is_deepspeeds(optimizer)
        if self._has_read_rates:
            call(_RATES, self._probe.read_rates, optimizer)
        if len(self._optimizers()) > 1:
            call(COUNTING, self._probe.watch_flags, optimizer)
        if self._norms is not None:
            call(_NORM, self._norms.keep, optimizer)
        if not has_closure:  # which has yet to compute the gradients
            self._sampler.before_update(optimizer)

    def log(self, loss: Any, scale: float = 1.0) -> None:
        """The loss of the batch, now, since the script may go on to change the tensor."""
        if self._in_batch and not self._is_paused:
            self.recorder.loss(loss, scale)

    def leave_batch(self, counted: bool = True) -> None:
        """Call it also after a fault, since it takes the FLOP counter off the thread."""
        was_in, self._in_batch = self._in_batch, False
        self._batch.let_go()
        if self._norms is not None:
            self._norms.forget()
        if was_in and self._phases is not None:
            self._phases.end_batch()
            if counted:
                self._guard.call(FLOPS, self._batch.end)

    def end_batch(self, size: BatchSize) -> None:
        self.recorder.batch(size)

    def end_step(self, standing: StepProgress) -> None:
        if not self._accounts_for_transfer:
            self._accounts_for_transfer = True
            self._guard.note(
                "time/transfer is absent: moving a batch counts as data where the loader does it, "
                'and else as forward, unless it is in tally.phase("transfer").'
            )
        self._batch.table.end_step()
        if compilation := self._compiles.end_step(standing.step):
            self.recorder.compiled(compilation)
        self.recorder.end_step(standing, flops=self._flops.end_step())

    def span(
        self, name: str, pause: bool, parent: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        if self._phases is not None and self._phases.is_listening:
            if pause:
                return self._paused(self._phases, name)
            if name == names.TRANSFER:
                self._accounts_for_transfer = True
                return self._phases.transfer()
        return super().span(name, pause, parent)

    @contextlib.contextmanager
    def _paused(self, phases: Phases, name: str) -> Iterator[None]:
        phases.stop()
        self._batch.let_go()
        self._is_paused = True
        try:
            with self.recorder.pause(name):
                yield
        finally:
            self._is_paused = False
            if self._in_batch:
                phases.listen()
                self._guard.call(FLOPS, self._batch.hold)

    def close(self, completed: bool) -> None:
        if completed and self._has_begun and self._optimizers() and not self._has_updated:
            self._guard.note("time/optimizer is absent: no optimizer.step() ran outside backward.")
        if completed and self._has_begun and self._norms is not None and not self._norms.has_kept:
            self._guard.note("gradient_norm is absent: no update followed a backward pass.")
        try:
            self._batch.let_go()
            super().close(completed)
        finally:
            self._patches.undo()
