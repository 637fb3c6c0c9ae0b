"""The peak of a device that no table has: the best rate of a few large matrix products."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import platformdirs
import psutil

from steptally.flops import TERA
from steptally.rows import DevicePeak

_SIZES = (256, 512, 1024, 2048, 4096)
_TRIALS = 3
#: A trial is long against the cost of waiting for the device.
_TRIAL_SECONDS = 0.005
#: The next size takes eight times as long.
_LARGE_ENOUGH_SECONDS = 0.004
#: A figure from a busy moment, or from before a driver's update, does not stay for good.
_CACHE_SECONDS = 7 * 24 * 3600

#: For a process that cannot write the cache's file.
_measured: dict[Path, float] = {}


class Hardware(Protocol):
    """The device that trains, as far as its peak goes."""

    name: str  #: as its driver reports it
    whole: bool  #: False for a part of the chip that `name` stands for
    setup: str  #: all else that a measured peak depends on

    def usual_dtype(self) -> str:
        """Return the dtype of the model's products, as far as that shows without counting them."""

    def matrix_product(self, dtype: str, size: int) -> Callable[[int], None]:
        """Return a function that multiplies two square matrices so many times, and waits."""


def processor() -> tuple[str, int]:
    """Return the CPU's name, and the cores that this process may use."""
    name = platform.machine()
    with contextlib.suppress(OSError, StopIteration):  # neither psutil nor `platform` has the name
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return name if "CPU" in name else f"{name} CPU", cores or 1


def measure_peak(hardware: Hardware, dtype: str) -> float:
    """Measure the peak in TFLOP/s, and cache it."""
    best = 0.0
    for size in _SIZES:
        multiply = hardware.matrix_product(dtype, size)
        multiply(1)
        repeats = math.ceil(_TRIAL_SECONDS / _time(multiply, 1))
        seconds = min(_time(multiply, repeats) for _ in range(_TRIALS)) / repeats
        best = max(best, 2 * size**3 / seconds / TERA)
        del multiply  # its matrices go before the next are made
        if seconds > _LARGE_ENOUGH_SECONDS:
            break
    _store(_file(hardware, dtype), best, hardware, dtype)
    return best


def _time(multiply: Callable[[int], None], repeats: int) -> float:
    start = time.perf_counter()
    multiply(repeats)
    return time.perf_counter() - start


def cached_peak(hardware: Hardware, dtype: str) -> float | None:
    """Return this very device's cached peak, or None if that is absent, stale or damaged."""
    file = _file(hardware, dtype)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        tflops = float(json.loads(file.read_bytes())["tflops"])
        if 0 < tflops < math.inf and time.time() - file.stat().st_mtime < _CACHE_SECONDS:
            return tflops
    return _measured.get(file)


def forget(peaks: Iterable[DevicePeak]) -> None:
    """Take these very figures out of the cache, so that the next run measures again."""
    wrong = [(peak.device, peak.dtype, peak.tflops) for peak in peaks if peak.method == "measured"]
    for file in _folder().glob("peak-*.json") if wrong else ():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(file.read_bytes())
            if (entry["device"], entry["dtype"], entry["tflops"]) in wrong:
                file.unlink()


def _folder() -> Path:
    return platformdirs.user_cache_path("steptally", appauthor=False)


def _file(hardware: Hardware, dtype: str) -> Path:
    """Return a figure's own cache file, so that processes never overwrite each other's."""
    key = hashlib.sha256(repr((hardware.name, hardware.setup, dtype)).encode()).hexdigest()[:16]
    return _folder() / f"peak-{key}.json"


def _store(file: Path, tflops: float, hardware: Hardware, dtype: str) -> None:
    entry = {"device": hardware.name, "setup": hardware.setup, "dtype": dtype, "tflops": tflops}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(entry), encoding="utf-8")
        draft.replace(file)
    except OSError:
        _measured[file] = tflops
