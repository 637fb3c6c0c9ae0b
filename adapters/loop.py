"""Follows a hand-written loop in any framework: its turns over the data, and its rounds."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from steptally.adapters.meter import Meter
from steptally.adapters.turns import Batches, Round
from steptally.budget import Budget, several_budgets
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.budget.batch_iterator import END, BatchIterator, one_pass
from steptally.callbacks.budget.loaders import length_of
from steptally.callbacks.budget.loop_counter import LoopCounter
from steptally.callbacks.guard import MEASURING, Guard
from steptally.callbacks.options import Options
from steptally.callbacks.rank_store import RankStore
from steptally.callbacks.recorder import Recorder
from steptally.errors import ConfigError
from steptally.position import BatchSize
from steptally.rows import Start

M = TypeVar("M", bound=Meter)

#: A script may look at its first batch once or twice without training on it.
_MOST_PUT_BACKS = 2


@dataclass(slots=True)
class ActiveBatch:
    """From handing out a batch until the loop comes back for the next."""

    feed: BatchIterator
    batch: Any
    size: BatchSize
    ends_pass: bool
    ends_step: bool
    trained: bool = False


class Loop(Generic[M]):
    """A turn is one batch. A framework's subclass reads its loaders, and makes its meter."""

    def __init__(self, options: Options, guard: Guard, counter: LoopCounter) -> None:
        self._options = options
        self.guard = guard
        self.step_counter = counter
        self.meter: M | None = None
        self.aggregator: Aggregator | None = None  #: outlives the meter, which holds the model
        self.closed = False
        self.turn: ActiveBatch | None = None
        self._measuring = guard.may_measure()
        self._told: Start | None = None
        self._feed: BatchIterator | None = None
        self._rank_store: RankStore | None = None
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._starting = threading.RLock()
        self._has_counted = False
        self._pauses = self._put_backs = 0
        self._latest_pass: object = None

    def _make_meter(self) -> M:
        raise NotImplementedError

    def _open_feed(self, data: Any) -> BatchIterator:
        """A feed that has been started."""
        raise NotImplementedError

    def _size_of(self, batch: Any) -> BatchSize:
        raise NotImplementedError

    def _was_trained_on(self, turn: ActiveBatch) -> bool:
        """For a turn that the loop has left."""
        raise NotImplementedError

    def _begin_turn(self, turn: ActiveBatch) -> None:
        """The batch is about to be handed out."""

    def _end_turn(self, turn: ActiveBatch, counted: bool) -> None:
        """The loop is done with the batch."""

    def _end_step(self) -> None:
        """The step counter has counted a step."""

    def _is_evaluating(self, data: Any) -> bool:
        """Whether a pass over this data is no part of the run."""
        return self._pauses > 0

    def _is_tracing(self) -> bool:
        """Whether a compiler is running the caller, which then times nothing."""
        return False

    def measure(self, event: Callable[[M], Any]) -> Any:
        """Do something with the meter, if there is one and it still works."""
        return self.meter and self.guard.call(MEASURING, event, self.meter)

    def start(self) -> None:
        """Make sure that measuring has begun. A phase may need that before the data is known."""
        if self._has_counted or self.closed or not self._measuring or os.getpid() != self._process:
            return
        at, replicas = self.step_counter.position, self.step_counter.replicas
        start = Start(at.steps, at.samples, at.tokens, replicas, pauses_recur=True)
        with self._starting:
            told, self._told = self._told, start
            if told is None:
                self.meter = self.guard.call(MEASURING, self._make_meter)
                self.aggregator = self.meter.aggregator if self.meter else None
                self.measure(lambda meter: meter.start(start, self._thread))
            elif start != told:
                self.measure(lambda meter: meter.recorder.restart(start))

    @property
    def _in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def adopt_thread(self) -> None:
        """Until measuring begins, the loop may be in another thread than the one that made it."""
        if self._told is None:
            self._thread = threading.current_thread()

    def batches(self, data: Any) -> Batches:
        self._check_open()
        if self._is_evaluating(data):
            return Batches(one_pass(data), lambda: length_of(data))
        feed = self._feed
        self._leave_turn()
        self.adopt_thread()
        if feed is None or feed.data is not data or self.step_counter.budget is None:
            self._feed = feed = self._open_feed(data)
        elif self.step_counter.spent:
            self.guard.warn(
                f"{self.step_counter.budget} is spent, so this call of tally.batches gives "
                "nothing. One "
                "call covers the whole budget; for a loop over epochs, use tally.rounds with "
                "epochs_per_round=1."
            )
        return self._batches(feed, None)

    def rounds(self, data: Any, budget: Budget) -> Iterator[Round]:
        self._check_open()
        if self.step_counter.budget is not None:
            raise several_budgets(self.step_counter.budget, budget)
        if self._feed is not None:
            raise ConfigError(
                f"{budget} counts from the start of a run, and this Tally has already handed out "
                "batches. Make a new Tally for the rounds."
            )
        self.adopt_thread()
        self.step_counter.budget = budget
        try:
            self._feed = feed = self._open_feed(data)
        except BaseException:
            self.step_counter.budget = None
            raise
        numbers = range(self.step_counter.rounds_done() + 1, (budget.rounds or 0) + 1)
        return (self._round(feed, number) for number in numbers)

    def _round(self, feed: BatchIterator, number: int) -> Round:
        self._leave_turn()
        return Round(number, lambda: self._batches(feed, number))

    def _batches(self, feed: BatchIterator, round_: int | None) -> Batches:
        counter, turns, length = self.step_counter, self._turns(feed, round_), None
        if counter.budget is None:
            return Batches(turns, lambda: length_of(feed.data))
        if counter.finish is not None and not counter.counting_samples:
            end = counter.batches_in(counter.round_end(round_) if round_ else counter.finish.step)
            length = None if end is None else max(end - counter.batches, 0)
        return Batches(turns, lambda: length)

    def _is_over(self, round_: int | None) -> bool:
        """Asked anew each time, since the first step may show that the plan was off."""
        counter = self.step_counter
        return self.closed or (
            round_ is not None and counter.position.steps >= counter.round_end(round_)
        )

    def _check_open(self) -> None:
        if self.closed:
            raise ConfigError("This Tally's run has ended. Make a new Tally for another run.")

    def _turns(self, feed: BatchIterator, round_: int | None) -> Iterator[Any]:
        self._leave_turn()
        self._latest_pass = this_pass = object()
        self.start()
        try:
            while not self._is_over(round_):
                if (turn := self._draw(feed)) is None:
                    break
                self.turn = turn
                self._begin_turn(turn)
                try:
                    yield turn.batch
                except GeneratorExit:
                    if self.turn is turn:
                        self._leave_turn()
                    raise
                if self.turn is turn:
                    self._put_backs = 0
                    self._finish_turn(turn, counted=True)
                elif self.turn is not None:
                    self._refuse_second_loop()
                del turn  # or the batch would stay on the device while the next is loaded
        finally:
            if self._latest_pass is this_pass:
                self.measure(lambda meter: meter.rest())
        if self.step_counter.spent:  # nothing is left to queue, so a summary may as well be whole
            self.measure(lambda meter: meter.recorder.collect(wait=True))

    def _refuse_second_loop(self) -> None:
        fault = ConfigError(
            "Two loops draw from tally.batches at once, so steps cannot be counted. Combine the "
            "loaders first, as in tally.batches(lambda: zip(a, b))."
        )
        self._leave_turn()
        if self.step_counter.budget is not None:
            raise fault
        self.guard.fail(MEASURING, fault)

    def _draw(self, feed: BatchIterator) -> ActiveBatch | None:
        if not self._in_own_thread:
            fault = RuntimeError("another thread reads tally.batches; prefetch inside it")
            self.guard.fail(MEASURING, fault)
        if (meter := self.meter) is not None:
            self.guard.call(MEASURING, meter.load)
        batch = feed.draw()
        ends_pass = batch is not END and feed.ends_pass()
        if meter is not None:
            self.guard.call(MEASURING, meter.loaded, batch is not END)
        if batch is END:
            return None
        size = self._size_of(batch)
        self.step_counter.expect(size)
        return ActiveBatch(feed, batch, size, ends_pass, self.step_counter.ends_step(ends_pass))

    def _leave_turn(self) -> None:
        """The loop was left, before or after it trained on its batch."""
        if (turn := self.turn) is None:
            return
        if counted := self._was_trained_on(turn):
            self._put_backs = 0
        elif self.step_counter.budget is not None:
            self._put_backs += 1
            if counted := self._put_backs > _MOST_PUT_BACKS:
                self._give_up_putting_back()
            else:
                turn.feed.put_back(turn.batch)
        self._finish_turn(turn, counted)
        self.measure(lambda meter: meter.rest())

    def _give_up_putting_back(self) -> None:
        """Or `next(iter(tally.batches(loader)))` would give the same batch for ever."""
        fault = RuntimeError(
            "each iterator of tally.batches is dropped before its batch is trained on. Keep one: "
            "batches = tally.batches(loader), then next(batches)."
        )
        self.guard.fail(MEASURING, fault)

    def _finish_turn(self, turn: ActiveBatch, counted: bool) -> None:
        self.turn = None
        self._end_turn(turn, counted)
        if counted:
            self._count(turn.size, turn.ends_pass)

    def _count(self, size: BatchSize, ends_pass: bool = False) -> None:
        ends_step, self._has_counted = self.step_counter.count(size, ends_pass), True
        if ends_step:
            self._end_step()
        if (meter := self.meter) is not None:
            self.guard.call(MEASURING, meter.end_batch, size)
            if ends_step:
                self.guard.call(MEASURING, meter.end_step, self.step_counter.standing())

    def recorder(self) -> Recorder | None:
        """For a phase or a timer, which may be the first thing to be measured."""
        if self.guard.call(MEASURING, self._is_tracing):
            return None
        if self.meter is None:
            self.start()
        recorder: Recorder | None = self.measure(lambda meter: meter.recorder)
        return recorder

    @contextlib.contextmanager
    def span(self, name: str, pause: bool, parent: str | None = None) -> Iterator[None]:
        span: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        ours = self._in_own_thread
        if self.recorder() and self.meter:
            span = self.meter.span(name, pause, parent)
        self._pauses += ours and pause
        try:
            with span:
                yield
        finally:
            self._pauses -= ours and pause

    def close(self, completed: bool) -> None:
        if self.closed:
            return
        self._put_backs = 0
        self._leave_turn()
        counter = self.step_counter
        if completed and self._told is None:
            self.start()
        self.closed, self._feed = True, None
        if completed and self._rank_store is not None:
            self._rank_store.conclude()
        if completed and counter.budget is not None and not counter.spent:
            self.guard.note(f"the loop ended before it reached {counter.budget}.")
        elif (
            completed
            and counter.replicas > 1
            and self._has_counted
            and (missed := counter.missed_samples())
        ):
            self.guard.warn(missed)
        if self.meter is not None:
            self.guard.call("closing the run", self.meter.close, completed)
            if completed:
                self.measure(lambda meter: meter.outputs.print_summary(meter.aggregator))
        self.meter = None
