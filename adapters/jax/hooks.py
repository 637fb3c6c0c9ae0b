"""The measuring half of a JAX run: calls of the step in, recorder calls out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp

from steptally import names
from steptally.adapters.jax import trees
from steptally.adapters.jax.backend import JaxProbe
from steptally.adapters.jax.distributed.store import rank_store
from steptally.adapters.jax.flops.call_flops import CallFlops
from steptally.adapters.jax.models import Model
from steptally.adapters.jax.params.count import GroupCounts
from steptally.adapters.jax.params.learning_rates import RATES, Rates
from steptally.adapters.jax.params.optimizers import TransformInfo
from steptally.adapters.jax.params.stalled_weights import WeightSampler
from steptally.adapters.jax.run_setup import describe
from steptally.adapters.jax.step_outputs import Mean, StepOutputs, late
from steptally.adapters.jax.timing.clocks import QueueClock
from steptally.adapters.jax.timing.compilations import Cause, CompileWatch
from steptally.adapters.jax.timing.profilers import profiler_for
from steptally.adapters.jax.wrapped_step import StepFunctionInfo
from steptally.adapters.meter import Meter
from steptally.adapters.outputs import JobOutputs
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.guard import COMPILATIONS, FLOPS, MEASURING, TIMING, Guard
from steptally.callbacks.options import Options
from steptally.callbacks.params.stalled_weights import STALLS, PendingSample
from steptally.callbacks.timing.profiling import Profiler
from steptally.capture import Capture
from steptally.position import BatchSize
from steptally.rows import Compilation
from steptally.text import seconds

_LOSS = "reading the loss"
_RECOMPILATIONS_NOTED = 5
_NOT_HEARING = contextlib.nullcontext()


class JaxMeter(Meter):
    """It exists from the first batch, call or phase on."""

    def __init__(
        self,
        options: Options,
        guard: Guard,
        model: Model,
        tx_infos: list[TransformInfo | None],
        group_counts: GroupCounts | None,
        rates: Rates | None,
        replicas: int | None,
    ) -> None:
        self._model = model
        self._rates = rates
        outputs = JobOutputs(options, guard, rank_store(guard))
        setup = functools.partial(describe, model, replicas)
        self._clock = clock = QueueClock()
        self._probe = JaxProbe(group_counts.count if group_counts else None, rates, guard)
        # What a phase or a pause has queued may finish much later, so each end needs a fence.
        super().__init__(options, guard, outputs, setup, clock, self._probe, fence=clock.fence)
        self._losses: dict[StepFunctionInfo, list[SupportsFloat]] = {}
        self._has_called = False
        self._loads = self._blind_loads = 0
        self._recompilations = 0
        self._warned_of_recompiling = False
        self._watch = CompileWatch()
        self._flops = CallFlops(options, self.recorder, model, self._drain)
        self._sampler: WeightSampler | None = None
        if group_counts is not None and (judge := self.recorder.stalls) is not None:
            self._sampler = guard.call(STALLS, WeightSampler, judge, model, group_counts, tx_infos)

    def _profiler(self, capture: Capture, rank: int) -> Profiler:
        return profiler_for(self._drain, capture, rank)

    def _drain(self) -> None:
        self._clock.fence()
        self._clock.wait(self._clock.mark())

    def call(
        self,
        function: Callable[..., Any],
        info: StepFunctionInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        step: int,
        in_step: bool,
    ) -> Any:
        """Call a wrapped function. Only its own errors are raised."""
        call, history = self._guard.call, info.history
        if history.just_compiled:
            call(COMPILATIONS, history.before_call, args, kwargs)
        self.recorder.lap(names.OTHER)
        self.recorder.enter_range(names.COMPUTE)
        named: dict[Any, Any] = dict(enumerate(args), **kwargs)
        hearing = call(FLOPS, self._flops.before_call, function, info, named) if in_step else None
        with self._watch as watch:
            with hearing or _NOT_HEARING:
                outputs = function(*args, **kwargs)
            self.recorder.leave_range()
            seconds = watch.take()
            history.count_call(compiled=seconds is not None)
            cause = call(COMPILATIONS, history.explain, args, kwargs)
            if seconds is not None:
                call(MEASURING, self._compiled, info, step, seconds, cause)
            if in_step:
                call(MEASURING, self._called, info, outputs)
        if in_step:
            call(FLOPS, self._flops.after_call, function, info, named, outputs)
        return outputs

    def loaded(self, arrived: bool = True) -> None:
        """A loader that kept the GIL has hidden when the device ran dry."""
        if arrived:
            self._loads += 1
            self._blind_loads += bool(self._guard.call(TIMING, self._clock.catch_up))
        super().loaded(arrived)

    def _compiled(
        self, info: StepFunctionInfo, step: int, time: float, cause: Cause | None
    ) -> None:
        if cause is None and info.history.calls > 1:
            cause = Cause("the cause is unknown")
        self.recorder.compiled(Compilation(step, info.name, time, cause.text if cause else None))
        if cause is None:
            return
        self._recompilations += 1
        text = f"{info.name} was compiled again in step {step}, for {seconds(time)}: "
        text += f"{cause.text}."
        # Nearly every run on several devices does this once, as its state takes the step's layout.
        settling = cause.only_placement and info.history.calls == 2
        if not (settling or self._warned_of_recompiling):
            self._warned_of_recompiling = True
            self._guard.warn(text)
        elif self._recompilations <= _RECOMPILATIONS_NOTED:
            self._guard.note(text)

    def _called(self, info: StepFunctionInfo, outputs: Any) -> None:
        """A wrapped step has queued its work."""
        guard = self._guard
        if info.results is None or info.history.just_compiled:
            self._locate(info, outputs)
        try:
            anchor, loss, norm = self._pick(info, outputs)
        except (LookupError, AttributeError, TypeError):  # it now returns something else
            self._locate(info, outputs)
            anchor, loss, norm = self._pick(info, outputs)
        self._has_called = True
        loss = None if loss is None else info.keep("loss", loss)
        norm = None if norm is None else info.keep("norm", norm)
        guard.call(TIMING, self._follow, info, anchor, norm if norm is not None else loss)
        if self._rates is not None and info.state_places:
            guard.call(RATES, self._rates.read, outputs, info.state_places, self._clock.follow)
        if self._watch.take() is not None:  # a program of ours
            self.recorder.compiled()
        if self._sampler is not None:
            guard.call(STALLS, self._sampler.called, outputs, info.weight_places)
        if loss is not None:
            self._losses.setdefault(info, []).append(late(loss))
        if norm is not None:
            self._probe.norm = late(norm)
        self.recorder.lap(names.COMPUTE)

    def _locate(self, info: StepFunctionInfo, outputs: Any) -> None:
        info.results = results = StepOutputs(outputs, self._model, info.selector)
        info.weight_places = {}
        if self._rates is not None:
            info.state_places = self._guard.call(RATES, self._rates.places_in, outputs) or []
        if results.in_doubt:
            self._guard.note(
                f"{info.name} returns numbers, and none is plainly the loss. Say which with "
                "wrap(step, loss=...)."
            )

    def _pick(self, info: StepFunctionInfo, outputs: Any) -> tuple[Any, Any, Any]:
        results = info.results
        assert results is not None
        anchor = None if results.anchor is None else trees.follow(outputs, results.anchor)
        wanted = self._options.gradient_norm and results.norm is not None
        norm = trees.follow(outputs, results.norm or ()) if wanted else None
        if info.selector is None:
            return anchor, results.loss(outputs), norm
        return anchor, self._guard.call(_LOSS, results.loss, outputs), norm

    def _follow(self, info: StepFunctionInfo, anchor: Any, kept: Any) -> None:
        if isinstance(kept, jax.Array) and info.is_one_program and self._clock.can_fence:
            return self._clock.follow(kept, info)
        if anchor is None:  # as where NNX has updated the model in place
            optimizers = [trained.optimizer() for trained in self._model.trained]
            counters = [o.step.get_value() for o in optimizers if o is not None]
            anchor = next((c for c in counters if not c.is_deleted()), None)
        return self._clock.follow_work_on(jnp.zeros(()) if anchor is None else anchor, info)

    def end_batch(self, size: BatchSize) -> None:
        losses, self._losses = self._losses, {}
        if len(losses) > 1:
            losses = {info: x for info, x in losses.items() if info.selector is not None}
            if len(losses) != 1:
                self._guard.note(
                    "loss is absent from steps in which several wrapped functions return one. "
                    "Pass loss= to the wrap of one of them."
                )
        chosen = next(iter(losses.values())) if len(losses) == 1 else None
        self.recorder.batch(size, chosen and (Mean(chosen) if len(chosen) > 1 else chosen[0]))

    def end_step(self, standing: StepProgress) -> None:
        if not self._has_called:
            self.recorder.untimed(
                "a step that calls no wrapped function has no time, loss or phases. Call the step "
                "through tally.wrap, and keep any prefetching inside tally.batches."
            )
        elif self._options.gradient_norm and self._probe.norm is None:
            self._guard.warn(
                "gradient_norm is absent: gradients stay inside a jitted step. Return "
                'optax.tree.norm(grads) from it, in a dict, as "grad_norm".'
            )
        self._has_called = False
        if self._sampler is not None:
            self._sample(self._sampler.end_step)
            self._sampler = None if self._sampler.is_done else self._sampler
        self.recorder.end_step(standing, flops=self._flops.end_step())

    def _sample(self, take: Callable[[Callable[[Any], None]], list[PendingSample]]) -> None:
        with CompileWatch() as ours:
            for look in self._guard.call(STALLS, take, self._clock.follow) or ():
                self.recorder.sample(look)
        if ours.take() is not None:
            self.recorder.compiled()

    def close(self, completed: bool) -> None:
        if self._blind_loads > max(self._loads / 2, 3):
            self._guard.note(
                "time/compute includes some of time/data: the device mostly finished while the "
                "loader kept Python too busy to notice. So the host is what limits this run."
            )
        try:
            if completed and self._sampler is not None:
                self._sample(self._sampler.close)
            super().close(completed)
        finally:
            self._clock.close()
