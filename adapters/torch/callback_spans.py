"""The phases, pauses and timers of a callback, which outlives the runs that it measures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from steptally.callbacks.recorder import Recorder
from steptally.callbacks.timers import Timer, Timers

Span = contextlib.AbstractContextManager[None]


class CallbackSpans:
    """Gives a callback its phases, pauses and timers. Outside a run or a traced call they idle."""

    def __init__(self) -> None:
        self._timers = Timers(self._recorder)

    def _recorder(self) -> Recorder | None:
        raise NotImplementedError

    def _open_span(self, recorder: Recorder, name: str, pause: bool, parent: str | None) -> Span:
        return recorder.span(name, pause, parent)

    def phase(self, name: str, parent: str | None = None) -> Span:
        """Time a part of the step, as `time/<name>`. It lies over the standard phases.

        Args:
            name: Any text.
            parent: The phase that this one lies under, if that is in another thread or process.
        """
        if torch.compiler.is_compiling():
            return contextlib.nullcontext()
        return self._span(name, False, parent)

    def pause(self, name: str) -> Span:
        """Keep this time out of the step time, as validation and checkpoints already are."""
        return contextlib.nullcontext() if torch.compiler.is_compiling() else self._span(name, True)

    def timer(self, name: str) -> Timer:
        """The timer of this name, with `start()`, `stop()` and `elapsed(reset=True)`."""
        return self._timers(name)

    @contextlib.contextmanager
    def _span(self, name: str, pause: bool, parent: str | None = None) -> Iterator[None]:
        if (recorder := self._recorder()) is None:
            yield
        else:
            with self._open_span(recorder, name, pause, parent):
                yield
