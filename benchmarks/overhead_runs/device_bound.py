"""A torch loop that keeps its device busy, while the host loads the next batch.

Run as a script, it is the command that `steptally nsight --run` profiles.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from overhead_runs.pace import Pace, checked
from steptally.adapters.torch import Tally
from steptally.analysis import load

_LOAD_SECONDS = 0.002
#: By then the tally has counted FLOPs, and found the peak.
_SETTLED = 10
#: An operator that nothing else in the step uses. It ends each step, for the profiler to find.
_LAST = "atan"


class _Run:
    def __init__(self, pace: Pace, device: str) -> None:
        width = 4096 if device == "cuda" else 256
        layers = (torch.nn.Linear(width, width, device=device) for _ in range(8))
        self.net = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=1e-4)
        self._batch = torch.randn(width // 2, width, device=device)
        self._pace = pace
        pace.drain = getattr(torch, device).synchronize

    def data(self) -> Iterator[torch.Tensor]:
        while True:
            until = time.perf_counter() + _LOAD_SECONDS
            while time.perf_counter() < until:
                pass
            yield self._batch

    def step(self, batch: torch.Tensor, tally: Tally | None = None) -> None:
        loss = self.net(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if tally is not None:
            tally.log(loss=loss)
        getattr(torch, _LAST)(batch[0])
        self._pace.step()


def bare(pace: Pace, device: str) -> None:
    run = _Run(pace, device)
    for batch in itertools.islice(run.data(), pace.steps):
        run.step(batch)


def tallied(pace: Pace, device: str, **options: Any) -> dict[str, Any]:
    run = _Run(pace, device)
    with Tally(run.net, run.optimizer, steps=pace.steps, **options) as tally:
        for batch in tally.batches(run.data):
            run.step(batch, tally)
    return checked(tally.summary(), pace.steps)


def beside_the_profiler(steps: int, device: str) -> tuple[float, float]:
    """The mean of the recorded step times, and that between the profiler's last kernels."""
    on_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as traced:
        tallied(Pace(steps), device, out="record")
    ends = sorted(
        event.time_range.end / 1e6
        for event in traced.events() or ()
        if _LAST in event.name.lower() and event.device_type.name == device.upper()
    )
    if len(ends) < steps:  # on a CPU, a step that is counted for FLOPs shows it twice
        raise RuntimeError(f"the profiler saw {len(ends)} {_LAST} kernels in {steps} steps")
    times = [row.time or 0.0 for row in load("record").steps[0][_SETTLED:]]
    return sum(times) / len(times), (ends[-1] - ends[-1 - len(times)]) / len(times)


class _Strict(Pace):
    def step(self) -> None:
        super().step()
        is_watched = _SETTLED <= self.taken < self.steps
        torch.cuda.set_sync_debug_mode("error" if is_watched else "default")


def forbidden_sync(steps: int) -> str | None:
    """What went wrong where waiting for the device was an error, if anything did."""
    try:
        tallied(_Strict(steps), "cuda", gradient_norm=True)
    except RuntimeError as error:  # raised by torch, or for the note that the tally made of it
        return str(error)
    return None


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


if __name__ == "__main__":
    tallied(Pace(30), sys.argv[1])
