"""The one object that an adapter reports to. None of its methods raises a measuring fault."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from steptally import names
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.backend import Clock, Probe
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.draft import NO_SCALARS, PendingStep
from steptally.callbacks.guard import COUNTING, PRINTING, TIMING
from steptally.callbacks.options import Part, Sync
from steptally.callbacks.params.stalled_weights import STALLS, PendingSample, StalledWeights
from steptally.callbacks.reading_schedule import ReadingSchedule
from steptally.callbacks.tape import Reading, Timeline, host_time
from steptally.callbacks.timing.profiling import ProfileWindow
from steptally.callbacks.timing.spans import UserSpans
from steptally.counts import ParamCount
from steptally.flops import Flops
from steptally.position import BatchSize, add_known
from steptally.rows import Compilation, End, Start

_SCALARS = "reading the loss and the optimizers"
_MEMORY = "reading memory"
#: After an exception the device may never finish, as when another rank has died.
_PATIENCE_SECONDS = 2.0
#: Quick steps wait for this long, or until they are this many, and become rows together. Between
#: two steps our code has left the processor's caches, so one by one it takes several times longer.
_HOLD_SECONDS, _MOST_HELD = 0.1, 64


class Recorder:
    """Turns an adapter's calls into finished rows, in order, without waiting for the device.

    The calls are `start`; then for each step any number of `lap`, `batch`, `phase` and `pause`,
    and one `end_step`; then `close`. `rest` and `resume` may come anywhere in between. Only `phase`
    and `pause` may be called from other threads. Without a clock, the rows have no times.
    `on_count` hears of the first parameter count and of each change, at once. `fence` is for a
    clock whose marks lie behind the user's own queued work only once that has been called.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        clock: Clock | None,
        probe: Probe,
        *,
        sync: Sync = "deferred",
        log_every: int = 50,
        phases: bool = True,
        on_count: Callable[[ParamCount], None] | None = None,
        fence: Callable[[], None] | None = None,
    ) -> None:
        self.aggregator = aggregator
        self.spans = UserSpans(aggregator, self.collect, fence)
        self.window: ProfileWindow | None = (
            None  #: set before `start`, where steps are to be profiled
        )
        self.axis_from = 0  #: where the loggers' x-axis has the first step
        self._guard = aggregator.guard
        self._clock = clock
        self._probe = probe
        self._wait = sync == "step"
        self._log_every = log_every
        self._phases = phases and clock is not None and not clock.blocking
        self._on_count = on_count
        self._counting = Part.WEIGHTS in aggregator.parts
        self._training = Part.TRAINING in aggregator.parts
        #: None where the weights are not to be sampled.
        self.stalls = StalledWeights() if self._counting and self._training and clock else None
        self._timeline: Timeline | None = None
        self._draft = PendingStep()
        self._pending: deque[PendingStep] = deque()
        self._count: ParamCount | None = None
        self._memory_cadence = ReadingSchedule()
        self._first = True
        self._look_closely = True
        self._axis = -1
        self._start = Start()
        self._collecting = False
        self._collect_at = 0.0
        self._awaited: PendingStep | None = (
            None  #: the latest that someone waits for, until it is a row
        )

    def start(
        self,
        start: Start,
        axis: int | None = None,
        resting: bool = False,
        thread: threading.Thread | None = None,
    ) -> None:
        """Start the clock. `axis` is the first place on the loggers' x-axis, if not the step.

        `thread` is the one that trains, if that is not the caller.
        """
        thread = thread or threading.current_thread()
        count = self._recount(started=False)
        self._start, origin = Start(wall_time=time.time()), host_time()
        if self._clock is not None:
            self._timeline = self._guard.call(
                TIMING, Timeline, self._clock, origin, resting, thread.name
            )
            if self._clock.blocking and Part.TIME in self.aggregator.parts:
                self._guard.note(
                    "time/<phase> is absent: this device is timed by waiting for it after each "
                    "step, which does not show when it finished a phase."
                )
        self._set_start(start, axis)
        if count is not None:
            self.aggregator.add(count)
        self.spans.start(self._timeline, origin, resting, thread.ident)
        self._reach_first_step()

    def restart(self, start: Start) -> None:
        """Before any step, replace what `start` was told. The clock runs on."""
        self._set_start(start, None)
        self._reach_first_step()

    def _set_start(self, start: Start, axis: int | None) -> None:
        self._axis = (start.step if axis is None else axis) - 1
        named = tuple(str(part.name).lower() for part in Part if part in self.aggregator.parts)
        parts = None if self.aggregator.parts == Part.ALL else named
        self._start = start._replace(wall_time=self._start.wall_time, parts=parts)
        self.aggregator.add(self._start)

    def _reach_first_step(self) -> None:
        """A profile of the first steps leaves out the rest before them."""
        if self.window is not None and self._first and not self.spans.resting:
            self.window.reach(self._start.step)

    def rest(self) -> None:
        """The program has left its loop. Until `resume`, time belongs to no step."""
        self.spans.set_resting(True)

    def resume(self) -> None:
        if self.spans.resting:
            self.spans.set_resting(False)
            self._reach_first_step()

    def lap(self, phase: str) -> None:
        """Name the time since the previous lap. In a pause or a rest, this does nothing."""
        timeline = self._timeline
        if timeline is not None and timeline.lapping:
            try:  # spelled out, because this runs ten times a step
                timeline.unread.append((timeline.clock.mark(), phase, timeline.inside, None))
            except Exception as error:
                self._guard.fail(TIMING, error)
                self._timeline = None

    @property
    def is_profiling(self) -> bool:
        return self.window is not None and self.window.is_open

    def enter_range(self, name: str) -> None:
        """Name the host's time from here on, if a profiler is running."""
        if self.window is not None:
            self.window.enter(name)

    def leave_range(self) -> None:
        if self.window is not None:
            self.window.leave()

    def phase(
        self, name: str, parent: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """A stretch that the user names, also as a decorator. It lies over the laps.

        `parent` is the phase that it lies under, where that runs in another thread or process.
        """
        return self.span(name, False, parent)

    def pause(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time that belongs to no step. In another thread the step goes on, so it is a phase."""
        return self.span(name, True)

    @contextlib.contextmanager
    def span(self, name: str, pause: bool, parent: str | None = None) -> Iterator[None]:
        """A pause or a phase."""
        name, parent = str(name), None if parent is None else str(parent)
        if not self.spans.in_training_thread:
            with self.spans.on_host(name, parent):
                yield
            return
        span = self.spans.open(name, pause, parent)
        self.enter_range(name if pause else names.user_phase(name))
        try:
            yield
        finally:
            self.leave_range()
            self.spans.end(span)

    def batch(self, size: BatchSize, loss: Any = None, loss_scale: float = 1.0) -> None:
        """A batch has been trained on. Its loss, still on the device, is `loss * loss_scale`."""
        draft = self._draft
        draft.batches += 1
        if draft.batches == 1:
            draft.samples, draft.tokens = size
        else:
            draft.samples = add_known(draft.samples, size.samples)
            draft.tokens = add_known(draft.tokens, size.tokens)
        if loss is not None:
            self.loss(loss, loss_scale)

    def loss(self, loss: Any, scale: float = 1.0) -> None:
        """One of the losses whose mean is the step's."""
        if self._training and loss is not None:
            fetched = self._guard.call(_SCALARS, self._probe.fetch, loss)
            if fetched is not None:
                self._draft.losses += ((fetched, scale),)

    def flag(self, flag: str) -> None:
        """Keep this step out of the averages."""
        if flag not in self._draft.flags:
            self._draft.flags += (flag,)

    def compiled(self, compilation: Compilation | None = None) -> None:
        """Something was compiled during this step."""
        self.flag(names.COMPILE)
        if compilation is not None:
            self.aggregator.add(compilation)

    def sample(self, look: PendingSample) -> None:
        """A look at the weights has been queued, and can be read after this step."""
        self._draft.looks += (look,)

    def untimed(self, why: str) -> None:
        """The clock has not seen this step's work, so it would give the time to queue that."""
        self._draft.timed = False
        self._guard.note(why)

    def look_closely(self) -> None:
        """Check the parameter count after the next step: layers tend to thaw between epochs."""
        self._look_closely = True

    def end_step(
        self,
        standing: StepProgress,
        axis: int | None = None,
        validations_left: int | None = 0,
        flops: Flops | None = None,
    ) -> None:
        """The step's work has been queued. By default its place on the x-axis is its index."""
        if (window := self.window) is not None and window.is_open:
            self.flag(names.PROFILE)
        draft, self._draft = self._draft, PendingStep()
        axis, every = standing.step - 1 if axis is None else axis, self._log_every
        draft.standing, draft.axis = standing, axis + self.axis_from
        draft.validations_left, draft.flops = validations_left, flops
        if standing.steps_left == 0 or (every and (axis + 1) // every > (self._axis + 1) // every):
            draft.log = True
        self._axis = axis
        self._ask_probe(draft)
        draft.beside = self.spans.end_step()
        self._pending.append(draft)  # first, or Ctrl-C could leave a mark with no draft
        if self._timeline is not None:
            draft.mark = self._guard.call(TIMING, self._timeline.end_step)
        if draft.log or draft.looks or draft.flags or self._wait:
            self._awaited = draft
        is_due = len(self._pending) >= _MOST_HELD or time.monotonic() >= self._collect_at
        if is_due or self._awaited is not None:
            self.collect(self._wait)
        if window is not None:
            window.reach(standing.step)

    def _ask_probe(self, draft: PendingStep) -> None:
        call, probe, first = self._guard.call, self._probe, self._first
        thorough = draft.log or self._look_closely
        self._first = self._look_closely = False
        if first:
            draft.flags = (names.WARMUP, *draft.flags)
        if self._counting and (first or call(COUNTING, probe.changed, thorough)):
            draft.count = self._recount(started=True)
        if self._training:
            draft.rates = call(_SCALARS, probe.learning_rates)
            draft.norms = call(_SCALARS, probe.gradient_norms)
            if thorough:
                draft.peak_memory = call(_MEMORY, probe.peak_memory)
            if self._memory_cadence.tick() and (memory := call(_MEMORY, probe.memory)):
                draft.memory = memory

    def _recount(self, started: bool) -> ParamCount | None:
        """The count, if it is news."""
        count = self._guard.call(COUNTING, self._probe.count, started) if self._counting else None
        if count is None or count == self._count:
            return None
        self._count = count
        if self._on_count is not None:
            self._guard.call(PRINTING, self._on_count, count)
        return count

    def collect(self, wait: bool = False) -> None:
        """Pass on the steps and spans that the device has finished; with `wait`, all steps."""
        if self._collecting:  # a logger of the user's has opened a phase
            return
        self._collecting, self._collect_at = True, time.monotonic() + _HOLD_SECONDS
        try:
            if self._timeline is not None:
                self._read(self._timeline, wait)
            while self._pending and self._timeline is None:
                self._finish(self._pending.popleft(), None)
        finally:
            self._collecting = False

    def _read(self, timeline: Timeline, wait: bool) -> None:
        if wait and self._pending:
            self._guard.call(TIMING, timeline.clock.wait, self._pending[-1].mark)
        self._guard.call(TIMING, timeline.read)
        while timeline.done:
            if isinstance(done := timeline.done[0], Reading):
                draft = self._pending[0]
                # Ctrl-C could part two calls, and give each later step the time of the next.
                del timeline.done[0], self._pending[0]
                self._finish(draft, done)
            else:
                del timeline.done[0]
                self.aggregator.add(done)
        if TIMING in self._guard.failed:
            self._timeline = None

    def _finish(self, draft: PendingStep, reading: Reading | None) -> None:
        # With no reading, a copy from the device may still be under way.
        scalars = self._guard.call(_SCALARS, draft.scalars, reading is not None) or NO_SCALARS
        if draft.count is not None:
            self.aggregator.add(draft.count)
        step = draft.row(reading, self._phases, scalars)
        self.aggregator.add(step)
        if reading is None:  # nothing shows when a look has arrived
            self.stalls = None
        elif self.stalls is not None:
            for stall in self._guard.call(STALLS, self.stalls.add, step, draft.looks) or ():
                self.aggregator.add(stall)
        if draft is self._awaited:
            self._awaited = None
        if draft.log:
            self.aggregator.log()

    def close(self, completed: bool = True) -> None:
        """Finish every step, log what is left, and close the record."""
        call = self._guard.call
        if self.window is not None:
            self.window.close()
        end = self._run_out(completed)
        if self._pending:
            self._guard.note("the last steps have no times: the device did not finish them.")
        self._timeline = None
        self.spans.close()
        self.collect()
        memory = call(_MEMORY, self._probe.peak_memory) if self._training else None
        # An exception can leave the model in the middle of a step, with layers toggled off.
        if completed and self._counting and call(COUNTING, self._probe.changed, True):
            count = self._recount(started=True)
            if count is not None:
                self.aggregator.add(count)
        if self.stalls is not None:
            looks = () if end is None else self._draft.looks
            for stall in call(STALLS, self.stalls.close, looks) or ():
                self.aggregator.add(stall)
        self.aggregator.add(End(completed, end, memory))
        self.aggregator.close()

    def _run_out(self, wait: bool) -> float | None:
        """Read the last marks, and give the time at which the run ends."""
        if (timeline := self._timeline) is None:
            return None
        self._guard.call(TIMING, timeline.stamp, None)
        if wait:
            self._guard.call(TIMING, timeline.wait)
        self.collect()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._timeline is not None and timeline.unread and time.monotonic() < deadline:
            time.sleep(0.01)
            self.collect()
        return None if self._timeline is None or timeline.unread else timeline.now
