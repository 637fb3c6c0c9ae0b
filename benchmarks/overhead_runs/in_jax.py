"""A Flax model in a hand-written loop: a tiny one, or one that keeps the device busy."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from overhead_runs.pace import Pace, checked
from steptally.adapters.jax import Tally


class Size(NamedTuple):
    width: int
    layers: int
    rows: int
    host_values: int = 0  #: that the loader sorts for each batch
    apart: bool = False  #: whether a CPU device gets a core of its own


#: All but the first keep such a device busy for longer than the host takes to load a batch.
_SIZES = {
    "tiny": Size(32, 2, 8),
    "cpu": Size(384, 4, 128, 150_000, apart=True),
    "shared": Size(384, 4, 128, 150_000),
    "gpu": Size(4096, 8, 8192, 300_000),
}
#: By then the tally has counted FLOPs, and looked at the weights.
_SETTLED = 10


# Several processes share the GPU, and each would take most of its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _part_the_cores() -> None:
    """As with an accelerator, the host's work then takes no cycles from the device."""
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) > 1:
        os.sched_setaffinity(0, cores[1:2])
        square = jax.numpy.ones((300, 300))
        (square @ square).block_until_ready()  # XLA starts its threads, which stay on that core
        os.sched_setaffinity(0, cores[:1])


@jax.jit
def train_step(state: TrainState, batch: Any) -> tuple[TrainState, jax.Array]:
    def loss_of(params: Any) -> Any:
        return (state.apply_fn(params, batch) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


class _Run:
    def __init__(self, pace: Pace, name: str) -> None:
        jax.config.update("jax_platforms", "cuda" if name == "gpu" else "cpu")
        self._pace, self._size = pace, (size := _SIZES[name])
        if size.apart:
            _part_the_cores()
        layers: list[Any] = [x for _ in range(size.layers) for x in (nn.Dense(size.width), nn.tanh)]
        net = nn.Sequential(layers)
        self._batch = jax.random.normal(jax.random.key(0), (size.rows, size.width))
        params = net.init(jax.random.key(1), self._batch)
        self.state = TrainState.create(apply_fn=net.apply, params=params, tx=optax.sgd(1e-4))
        pace.drain = lambda: jax.block_until_ready(self.state)

    def data(self) -> Iterator[Any]:
        values = np.random.default_rng(0).random(self._size.host_values)
        while True:
            if values.size:
                np.sort(values)
            yield self._batch

    def train(self, step: Any, batches: Any, block: bool = False) -> None:
        for batch in batches:
            self._pace.step()  # here, so that a turn begins by giving the idle device work
            self.state, loss = step(self.state, batch)
            if block:
                loss.block_until_ready()


def bare(pace: Pace, size: str = "tiny", block: bool = False) -> None:
    run = _Run(pace, size)
    run.train(train_step, itertools.islice(run.data(), pace.steps), block)


def tallied(pace: Pace, size: str = "tiny") -> dict[str, Any]:
    run = _Run(pace, size)
    with Tally(run.state, steps=pace.steps) as tally:
        run.train(tally.wrap(train_step), tally.batches(run.data))
    return checked(tally.summary(), pace.steps)


class _Stopwatch(Pace):
    """Waits for the device at two steps only, between which the host runs ahead."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._moments: list[float] = []

    def step(self) -> None:
        super().step()
        if self.taken in (_SETTLED, self.steps):
            self.drain()
            self._moments.append(time.perf_counter())

    def step_time(self) -> float:
        first, last = self._moments
        return (last - first) / (self.steps - _SETTLED)


def beside_a_stopwatch(steps: int, size: str) -> tuple[float, float]:
    """The tally's step time, and the stopwatch's."""
    stopwatch = _Stopwatch(steps)
    return tallied(stopwatch, size)["step_time"], stopwatch.step_time()
