"""What an adapter supplies so that the recorder can see its device and its framework."""

from __future__ import annotations

import contextlib
import mmap
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, SupportsFloat

from steptally.counts import ParamCount


class Clock(Protocol):
    """Tells when a device reached points in its queue of work."""

    #: True if `mark` has to wait for the device. The recorder then marks only the ends of steps
    #: and of pauses, and reports no phases.
    blocking: bool

    def mark(self) -> Any:
        """A point behind all the work queued so far."""

    def elapsed(self, start: Any, end: Any) -> float | None:
        """Seconds between two marks, or None until the device reaches `end`. Never blocks."""

    def wait(self, mark: Any) -> None:
        """Block until the device reaches `mark`."""


class Memory(NamedTuple):
    """Bytes in use now, under the names that a step's row has for them."""

    memory: int | None
    host_memory: int | None = None


class Probe(Protocol):
    """Looks into one framework's model, optimizers and tensors."""

    def changed(self, thorough: bool) -> bool:
        """Whether the count may be out of date. Unless `thorough`, this is asked every step."""

    def count(self, started: bool) -> ParamCount | None:
        """The parameters; None if they cannot be known before a step has run."""

    def fetch(self, scalar: Any) -> SupportsFloat | None:
        """Start copying a scalar to the host. It is read once the next mark has been reached."""

    def learning_rates(self) -> dict[str, SupportsFloat]:
        """Each group's rate in the step that is ending, fetched."""

    def gradient_norms(self) -> list[SupportsFloat]:
        """Each optimizer's gradient norm in the step that is ending, fetched."""

    def peak_memory(self) -> int | None:
        """The most bytes in use so far."""

    def memory(self) -> Memory:
        """As the allocator has it, without asking the device."""


class Hardware(Protocol):
    """The device that trains, as far as its peak goes."""

    name: str  #: as its driver reports it
    whole: bool  #: False for a part of the chip that `name` stands for
    setup: str  #: all else that a measured peak depends on

    def usual_dtype(self) -> str:
        """The dtype of the model's products, as far as that shows without counting them."""

    def matrix_product(self, dtype: str, size: int) -> Callable[[int], None]:
        """A function that multiplies two square matrices so many times, and waits for that."""


class HostClock:
    """For a CPU that finishes each piece of work before the call returns."""

    blocking = False

    def mark(self) -> float:
        return time.perf_counter()

    def elapsed(self, start: float, end: float) -> float:
        return end - start

    def wait(self, mark: float) -> None:
        pass


def processor() -> tuple[str, int]:
    """The CPU's name, and the cores that this process may use."""
    name = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return name if "CPU" in name else f"{name} CPU", cores


def process_memory() -> int | None:
    """This process's anonymous resident bytes. A mapped data set would look like a leak."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, mapped, *_ = map(int, file.read().split())
    except OSError:
        return None
    # Every process maps files, so a kernel that reports none cannot tell the two apart.
    return (resident - mapped) * mmap.PAGESIZE if mapped else None


def process_peak_memory() -> int | None:
    """The most resident memory that this process has held, in bytes."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
