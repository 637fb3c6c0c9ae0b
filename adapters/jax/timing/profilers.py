"""The two ways to profile a window of JAX steps. `drain` waits for the work queued so far."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path

import jax

from steptally.callbacks.timing.profiling import Profiler, Range
from steptally.capture import Capture


class TraceProfiler:
    """JAX's own profiler, whose folder TensorBoard and Perfetto read."""

    def __init__(self, drain: Callable[[], None], folder: str) -> None:
        self._drain = drain
        self._folder = folder

    def start(self) -> None:
        self._drain()
        jax.profiler.start_trace(self._folder)

    def stop(self) -> Path:
        try:
            self._drain()
        finally:
            jax.profiler.stop_trace()
        return Path(self._folder)

    def range(self, name: str) -> Range:
        named: Range = jax.profiler.TraceAnnotation(name)
        return named


class NsightProfiler:
    """Tells the Nsight tool that started this process when to collect, through the driver."""

    def __init__(self, drain: Callable[[], None]) -> None:
        if jax.default_backend() != "gpu":
            raise RuntimeError(
                f"Nsight profiles NVIDIA GPUs, and this run is on {jax.default_backend()}"
            )
        self._drain = drain
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._nvtx = importlib.import_module("nvtx") if importlib.util.find_spec("nvtx") else None

    def start(self) -> None:
        self._drain()
        self._call("cuProfilerStart")

    def stop(self) -> None:
        self._drain()
        self._call("cuProfilerStop")

    def _call(self, function: str) -> None:
        """Call a function of the CUDA driver's profiler.

        It acts on this thread's context, and XLA may have launched from other threads only.
        """
        driver, device, context = self._driver, ctypes.c_int(), ctypes.c_void_p()
        ordinal = jax.local_devices()[0].local_hardware_id or 0
        _check(driver.cuDeviceGet(ctypes.byref(device), ordinal))
        _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        try:
            _check(driver.cuCtxPushCurrent_v2(context))
            status = getattr(driver, function)()
            driver.cuCtxPopCurrent_v2(ctypes.byref(context))
            _check(status)
        finally:
            driver.cuDevicePrimaryCtxRelease_v2(device)

    def range(self, name: str) -> Range:
        return contextlib.nullcontext() if self._nvtx is None else self._nvtx.annotate(name)


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"the CUDA driver returned error {status}")


def profiler_for(drain: Callable[[], None], capture: Capture, rank: int) -> Profiler:
    return NsightProfiler(drain) if capture.by == "nsight" else TraceProfiler(drain, capture.folder)
