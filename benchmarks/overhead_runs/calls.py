"""Counts the calls of steptally's Python functions, in every thread."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from overhead_runs.pace import Pace

#: By then FLOPs have been counted, and the weights have been sampled.
_SETTLED = 200
_LAYERS = ("", ".callbacks", ".loggers", ".analysis", ".adapters")


class CallCounter(Pace):
    """Counts over whole stretches of steps, so work that is deferred or logged now and then is in.

    A generator that resumes counts as a call, and so does a comprehension.
    """

    def __init__(self, counted_steps: int) -> None:
        super().__init__(_SETTLED + counted_steps + 1)
        self._counted_steps = counted_steps
        self._calls: Counter[CodeType] = Counter()

    def _hear(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _SETTLED < self.taken < self.steps:
            self._calls[frame.f_code] += 1

    def calls_per_step(self, loop: Callable[[Pace], Any]) -> dict[str, float]:
        """Run the loop, and return the calls of each of our functions in a mean step."""
        threading.setprofile(self._hear)
        sys.setprofile(self._hear)
        try:
            loop(self)
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        layers = [importlib.import_module(f"steptally{layer}") for layer in _LAYERS]
        folders = tuple(os.path.dirname(str(layer.__file__)) + os.sep for layer in layers)
        return {
            f"{code.co_filename}:{code.co_firstlineno} {code.co_name}": calls / self._counted_steps
            for code, calls in self._calls.most_common()
            if code.co_filename.startswith(folders)
        }
