"""The JAX backend: the recorder's view of a model, its optimizers and its devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import jax

from steptally.adapters.jax import run_setup
from steptally.adapters.jax.models import Model
from steptally.adapters.jax.step_outputs import late
from steptally.adapters.jax.timing.clocks import QueueClock
from steptally.adapters.jax.timing.profilers import profiler_for
from steptally.callbacks.gauges import memory_gauges
from steptally.callbacks.timing.profiling import Profiler
from steptally.capture import Capture
from steptally.counts import ParamCount


class JaxBackend:
    """Gives the recorder its view of a JAX run. Parameters are counted once, as they are fixed."""

    def __init__(self, model: Model, count: ParamCount | None, replicas: int | None) -> None:
        self._count = count
        self.clock = QueueClock()
        self.fetch: Callable[[Any], SupportsFloat] = late
        self.learning_rates: dict[str, SupportsFloat] = {}
        # What a phase or a pause has queued may finish much later, so each end needs a fence.
        self.fence: Callable[[], None] = self.clock.fence
        self.describe: Callable[[], dict[str, Any]] = partial(run_setup.describe, model, replicas)
        peak, in_use = (partial(_of_fullest_device, f"{p}bytes_in_use") for p in ("peak_", ""))
        self.gauges = memory_gauges(None if jax.default_backend() == "cpu" else (peak, in_use))

    def count_params(self, started: bool) -> ParamCount | None:
        return self._count

    def drain(self) -> None:
        """Wait for all the work that has been queued."""
        self.clock.fence()
        self.clock.wait(self.clock.mark())

    def profiler(self, capture: Capture, rank: int) -> Profiler:
        return profiler_for(self.drain, capture, rank)


def _of_fullest_device(figure: str) -> int | None:
    found = [(device.memory_stats() or {}).get(figure) for device in jax.local_devices()]
    return max((each for each in found if each is not None), default=None)
