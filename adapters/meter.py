"""The measuring half of a run whose loop we follow batch by batch, in any framework."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from steptally import names
from steptally.adapters.outputs import JobOutputs, Setup
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.backend import Clock, Probe
from steptally.callbacks.budget.step_counter import StepProgress
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Options, Part
from steptally.callbacks.recorder import Recorder
from steptally.callbacks.timing.profiling import Profiler
from steptally.capture import Capture
from steptally.position import BatchSize
from steptally.rows import Start

_LOG_EVERY = 50


class Meter:
    """`start`; for each batch `load`, `loaded` and `end_batch`; for each step `end_step`.

    `frameworks` are the loggers that the framework also writes to.
    """

    def __init__(
        self,
        options: Options,
        guard: Guard,
        outputs: JobOutputs,
        setup: Setup,
        clock: Clock | None,
        probe: Probe,
        parts: Part = Part.ALL,
        frameworks: Sequence[Any] = (),
        fence: Callable[[], None] | None = None,
    ) -> None:
        self._options = options
        self._guard = guard
        self.outputs = outputs
        record = outputs.open_record(setup)
        self.aggregator = Aggregator(parts, guard, record, outputs.open_loggers(frameworks))
        self.recorder = Recorder(
            self.aggregator,
            clock,
            probe,
            sync=options.sync,
            log_every=options.log_every or _LOG_EVERY,
            on_count=outputs.print_count,
            fence=fence,
        )

    def _profiler(self, capture: Capture, rank: int) -> Profiler:
        raise NotImplementedError

    def start(self, start: Start, thread: threading.Thread | None = None) -> None:
        """Start the clock, outside the loop."""
        recorder = self.recorder
        recorder.window = self.outputs.open_window(recorder, start.step, self._profiler)
        recorder.start(start, resting=True, thread=thread)

    def load(self) -> None:
        """The host turns to the data."""
        self.recorder.resume()
        self.recorder.lap(names.OTHER)
        self.recorder.enter_range(names.DATA)

    def loaded(self, arrived: bool = True) -> None:
        """A batch has arrived, or else the data has ended."""
        self.recorder.leave_range()
        self.recorder.lap(names.DATA)

    def end_batch(self, size: BatchSize) -> None:
        raise NotImplementedError

    def end_step(self, standing: StepProgress) -> None:
        raise NotImplementedError

    def rest(self) -> None:
        """The program leaves its loop, and its time belongs to no step until the next `load`."""
        self.recorder.rest()

    def span(
        self, name: str, pause: bool, parent: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        return self.recorder.span(name, pause, parent)

    def close(self, completed: bool) -> None:
        try:
            self.recorder.close(completed)
        finally:
            self.outputs.close_loggers(completed)
        if completed:
            self.outputs.retire()
