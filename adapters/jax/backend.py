"""The recorder's view of a JAX model, its optimizers and its devices."""

from __future__ import annotations

from typing import SupportsFloat

import jax

from steptally.adapters.jax.params.learning_rates import RATES, Rates
from steptally.callbacks.backend import Memory, process_memory, process_peak_memory
from steptally.callbacks.guard import Guard
from steptally.counts import ParamCount


class JaxProbe:
    """The count is made once: a jitted step cannot change what its optimizer updates."""

    def __init__(self, count: ParamCount | None, rates: Rates | None, guard: Guard) -> None:
        self._count = count
        self._rates = rates
        self._guard = guard
        self.norm: SupportsFloat | None = None

    def changed(self, thorough: bool) -> bool:
        return False

    def count(self, started: bool) -> ParamCount | None:
        return self._count

    def fetch(self, scalar: SupportsFloat) -> SupportsFloat:
        return scalar

    def learning_rates(self) -> dict[str, SupportsFloat]:
        return {} if self._rates is None else self._guard.call(RATES, self._rates.latest) or {}

    def gradient_norms(self) -> list[SupportsFloat]:
        norm, self.norm = self.norm, None
        return [] if norm is None else [norm]

    def peak_memory(self) -> int | None:
        on_cpu = jax.default_backend() == "cpu"
        return process_peak_memory() if on_cpu else _of_fullest_device("peak_bytes_in_use")

    def memory(self) -> Memory:
        if jax.default_backend() == "cpu":
            return Memory(process_memory())
        return Memory(_of_fullest_device("bytes_in_use"), process_memory())


def _of_fullest_device(figure: str) -> int | None:
    found = [(device.memory_stats() or {}).get(figure) for device in jax.local_devices()]
    return max((each for each in found if each is not None), default=None)
