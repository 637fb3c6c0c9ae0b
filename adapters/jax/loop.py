"""Follows a JAX loop's calls of the wrapped steps, within its turns over the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from steptally.adapters.jax import private
from steptally.adapters.jax.distributed.store import rank_store
from steptally.adapters.jax.hooks import JaxMeter
from steptally.adapters.jax.throughput.batch_sizes import BatchSizes
from steptally.adapters.jax.wrapped_step import StepFunctionInfo
from steptally.adapters.loop import ActiveBatch, Loop
from steptally.callbacks.budget.batch_iterator import BatchIterator, LoaderInfo
from steptally.callbacks.budget.loaders import batch_size_of, inside_bar
from steptally.callbacks.budget.loop_counter import CarryingCounter
from steptally.callbacks.guard import MEASURING, Guard
from steptally.callbacks.options import Options
from steptally.position import BatchSize

#: Apart from measuring: the budget depends on it, and must come out the same on every rank.
_SHARES = "reading how a batch is split"


class JaxLoop(Loop[JaxMeter]):
    """A turn of `batches` is one batch. In a loop without it, each wrapped call is."""

    def __init__(
        self,
        options: Options,
        guard: Guard,
        counter: CarryingCounter,
        sizes: BatchSizes,
        make_meter: Callable[[], JaxMeter],
    ) -> None:
        super().__init__(options, guard, counter)
        self._sizes = sizes
        self._meter_from = make_meter
        self._stray_calls = 0
        self._wraps = False

    def _make_meter(self) -> JaxMeter:
        return self._meter_from()

    def _open_feed(self, data: Any) -> BatchIterator:
        guard = self.guard
        self._sizes.expect(batch_size_of(loader := inside_bar(data)))
        layout = guard.call("reading the loader", private.grain_layout, loader) or LoaderInfo()
        self._rank_store = self._rank_store or rank_store(guard)
        feed = BatchIterator(
            data,
            layout,
            self._options,
            self.step_counter,
            guard,
            self._size_of,
            self._rank_store.agree,
        )
        feed.start()
        return feed

    def _size_of(self, batch: Any) -> BatchSize:
        size = self._sizes(batch)
        self._follow_shares()
        return size

    def _follow_shares(self) -> bool:
        """Take up the data-parallel size that the first batch has shown, if that is news."""
        shares = self._sizes.shares
        if shares is None or shares == self.step_counter.replicas or self._has_counted:
            return False
        self.step_counter.set_replicas(shares)
        return True

    def _was_trained_on(self, turn: ActiveBatch) -> bool:
        return turn.trained or not self._wraps

    def _is_tracing(self) -> bool:
        return private.is_tracing()

    def add_step(self, info: StepFunctionInfo) -> None:
        self._wraps = True
        if info.is_pmap and self._sizes.devices is None:
            self._sizes.devices = jax.local_device_count()

    def call(
        self,
        function: Callable[..., Any],
        info: StepFunctionInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not self._is_training():
            return function(*args, **kwargs)
        guard, turn = self.guard, self.turn
        alone = self._feed is None and self.step_counter.budget is None
        if alone:
            guard.call(_SHARES, self._sizes.find_shares, info, args, kwargs, None)
            size = self._sizes.of_call(info, args, kwargs)
            self._follow_shares()
            self.start()
            self.measure(lambda meter: meter.recorder.resume())
        elif turn is None:
            self._note_stray_call()
        elif not (turn.trained or (self._has_counted and self._sizes.is_settled)):
            guard.call(_SHARES, self._check_size, turn, info, args, kwargs)
            self.start()
        if (meter := self.meter) is None:
            outputs = function(*args, **kwargs)
        else:
            in_step, step = turn is not None or alone, self.step_counter.position.steps + 1
            outputs = meter.call(function, info, args, kwargs, step, in_step)
        if turn is not None:
            turn.trained = True
        elif alone:
            self._count(size)
        return outputs

    def _is_training(self) -> bool:
        """False for a call that evaluates, is only traced, or comes from another thread."""
        self.adopt_thread()
        if self.closed or self._pauses or not self._in_own_thread:
            return False
        return not self.guard.call(MEASURING, private.is_tracing)

    def _check_size(
        self, turn: ActiveBatch, info: StepFunctionInfo, args: Any, kwargs: dict[str, Any]
    ) -> None:
        mistaken = self._sizes.was_mistaken(args, kwargs)
        self._sizes.find_shares(info, args, kwargs, turn.batch)
        if (self._follow_shares() or mistaken) and self._feed is not None:
            turn.size = self._sizes(turn.batch)
            self._feed.plan(turn.size.samples)

    def _note_stray_call(self) -> None:
        self._stray_calls += 1
        if self._stray_calls == 2 and self._feed is None:  # one call may be to compile the step
            self.guard.warn(
                f"{self.step_counter.budget} cannot end a loop that does not draw from "
                "tally.batches, "
                "and these calls are not counted. Write: for batch in tally.batches(loader)."
            )
