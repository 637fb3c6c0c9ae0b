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
from steptally.adapters.jax.clock import QueueClock
from steptally.adapters.jax.compiles import Cause, CompileWatch
from steptally.adapters.jax.counting import Census
from steptally.adapters.jax.flops import CallFlops
from steptally.adapters.jax.models import Model
from steptally.adapters.jax.optimizers import Anatomy
from steptally.adapters.jax.probe import JaxProbe
from steptally.adapters.jax.profilers import profiler_for
from steptally.adapters.jax.rates import RATES, Rates
from steptally.adapters.jax.results import Mean, Results, late
from steptally.adapters.jax.setups import describe
from steptally.adapters.jax.stalls import WeightSampler
from steptally.adapters.jax.steps import Traits
from steptally.adapters.jax.store import peers
from steptally.adapters.meter import Meter
from steptally.adapters.outputs import JobOutputs
from steptally.callbacks.guard import COMPILATIONS, FLOPS, MEASURING, TIMING, Guard
from steptally.callbacks.options import Options
from steptally.callbacks.pacer import Standing
from steptally.callbacks.profiling import Profiler
from steptally.callbacks.stalls import STALLS, Look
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
        anatomies: list[Anatomy | None],
        census: Census | None,
        rates: Rates | None,
        replicas: int | None,
    ) -> None:
        self._model = model
        self._rates = rates
        outputs = JobOutputs(options, guard, peers(guard))
        setup = functools.partial(describe, model, replicas)
        self._clock = clock = QueueClock()
        self._probe = JaxProbe(census.count if census else None, rates, guard)
        # What a phase or a pause has queued may finish much later, so each end needs a fence.
        super().__init__(options, guard, outputs, setup, clock, self._probe, fence=clock.fence)
        self._losses: dict[Traits, list[SupportsFloat]] = {}
        self._has_called = False
        self._loads = self._blind_loads = 0
        self._recompilations = 0
        self._warned_of_recompiling = False
        self._watch = CompileWatch()
        self._flops = CallFlops(options, self.recorder, model, self._drain)
        self._sampler: WeightSampler | None = None
        if census is not None and (judge := self.recorder.stalls) is not None:
            self._sampler = guard.call(STALLS, WeightSampler, judge, model, census, anatomies)

    def _profiler(self, capture: Capture, rank: int) -> Profiler:
        return profiler_for(self._drain, capture, rank)

    def _drain(self) -> None:
        self._clock.fence()
        self._clock.wait(self._clock.mark())

    def call(
        self,
        function: Callable[..., Any],
        traits: Traits,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        step: int,
        in_step: bool,
    ) -> Any:
        """Call a wrapped function. Only its own errors are raised."""
        call, history = self._guard.call, traits.history
        if history.just_compiled:
            call(COMPILATIONS, history.before_call, args, kwargs)
        self.recorder.lap(names.OTHER)
        self.recorder.enter_range(names.COMPUTE)
        named: dict[Any, Any] = dict(enumerate(args), **kwargs)
        hearing = call(FLOPS, self._flops.before_call, function, traits, named) if in_step else None
        with self._watch as watch:
            with hearing or _NOT_HEARING:
                outputs = function(*args, **kwargs)
            self.recorder.leave_range()
            seconds = watch.take()
            history.count_call(compiled=seconds is not None)
            cause = call(COMPILATIONS, history.explain, args, kwargs)
            if seconds is not None:
                call(MEASURING, self._compiled, traits, step, seconds, cause)
            if in_step:
                call(MEASURING, self._called, traits, outputs)
        if in_step:
            call(FLOPS, self._flops.after_call, function, traits, named, outputs)
        return outputs

    def loaded(self, arrived: bool = True) -> None:
        """A loader that kept the GIL has hidden when the device ran dry."""
        if arrived:
            self._loads += 1
            self._blind_loads += bool(self._guard.call(TIMING, self._clock.catch_up))
        super().loaded(arrived)

    def _compiled(self, traits: Traits, step: int, time: float, cause: Cause | None) -> None:
        if cause is None and traits.history.calls > 1:
            cause = Cause("the cause is unknown")
        self.recorder.compiled(Compilation(step, traits.name, time, cause.text if cause else None))
        if cause is None:
            return
        self._recompilations += 1
        text = f"{traits.name} was compiled again in step {step}, for {seconds(time)}: "
        text += f"{cause.text}."
        # Nearly every run on several devices does this once, as its state takes the step's layout.
        settling = cause.only_placement and traits.history.calls == 2
        if not (settling or self._warned_of_recompiling):
            self._warned_of_recompiling = True
            self._guard.warn(text)
        elif self._recompilations <= _RECOMPILATIONS_NOTED:
            self._guard.note(text)

    def _called(self, traits: Traits, outputs: Any) -> None:
        """A wrapped step has queued its work."""
        guard = self._guard
        if traits.results is None or traits.history.just_compiled:
            self._locate(traits, outputs)
        try:
            anchor, loss, norm = self._pick(traits, outputs)
        except (LookupError, AttributeError, TypeError):  # it now returns something else
            self._locate(traits, outputs)
            anchor, loss, norm = self._pick(traits, outputs)
        self._has_called = True
        loss = None if loss is None else traits.keep("loss", loss)
        norm = None if norm is None else traits.keep("norm", norm)
        guard.call(TIMING, self._follow, traits, anchor, norm if norm is not None else loss)
        if self._rates is not None and traits.state_places:
            guard.call(RATES, self._rates.read, outputs, traits.state_places, self._clock.follow)
        if self._watch.take() is not None:  # a program of ours
            self.recorder.compiled()
        if self._sampler is not None:
            guard.call(STALLS, self._sampler.called, outputs, traits.weight_places)
        if loss is not None:
            self._losses.setdefault(traits, []).append(late(loss))
        if norm is not None:
            self._probe.norm = late(norm)
        self.recorder.lap(names.COMPUTE)

    def _locate(self, traits: Traits, outputs: Any) -> None:
        traits.results = results = Results(outputs, self._model, traits.selector)
        traits.weight_places = {}
        if self._rates is not None:
            traits.state_places = self._guard.call(RATES, self._rates.places_in, outputs) or []
        if results.in_doubt:
            self._guard.note(
                f"{traits.name} returns numbers, and none is plainly the loss. Say which with "
                "wrap(step, loss=...)."
            )

    def _pick(self, traits: Traits, outputs: Any) -> tuple[Any, Any, Any]:
        results = traits.results
        assert results is not None
        anchor = None if results.anchor is None else trees.follow(outputs, results.anchor)
        wanted = self._options.gradient_norm and results.norm is not None
        norm = trees.follow(outputs, results.norm or ()) if wanted else None
        if traits.selector is None:
            return anchor, results.loss(outputs), norm
        return anchor, self._guard.call(_LOSS, results.loss, outputs), norm

    def _follow(self, traits: Traits, anchor: Any, kept: Any) -> None:
        if isinstance(kept, jax.Array) and traits.is_one_program and self._clock.can_fence:
            return self._clock.follow(kept, traits)
        if anchor is None:  # as where NNX has updated the model in place
            optimizers = [trained.optimizer() for trained in self._model.trained]
            counters = [o.step.get_value() for o in optimizers if o is not None]
            anchor = next((c for c in counters if not c.is_deleted()), None)
        return self._clock.follow_work_on(jnp.zeros(()) if anchor is None else anchor, traits)

    def end_batch(self, size: BatchSize) -> None:
        losses, self._losses = self._losses, {}
        if len(losses) > 1:
            losses = {traits: x for traits, x in losses.items() if traits.selector is not None}
            if len(losses) != 1:
                self._guard.note(
                    "loss is absent from steps in which several wrapped functions return one. "
                    "Pass loss= to the wrap of one of them."
                )
        chosen = next(iter(losses.values())) if len(losses) == 1 else None
        self.recorder.batch(size, chosen and (Mean(chosen) if len(chosen) > 1 else chosen[0]))

    def end_step(self, standing: Standing) -> None:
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

    def _sample(self, take: Callable[[Callable[[Any], None]], list[Look]]) -> None:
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
