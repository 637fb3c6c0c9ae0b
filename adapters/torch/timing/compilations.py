"""Sums up what `torch.compile` did in a step, and tells a recompilation from a first one."""

from __future__ import annotations

import re
from collections.abc import Callable

from steptally.adapters.measured_run import MeasuredRun
from steptally.adapters.torch.flops.compiled_graphs import watch_compiler
from steptally.adapters.torch.private import CompiledFrame, Describe
from steptally.callbacks.guard import COMPILATIONS
from steptally.rows import Compilation
from steptally.text import printable

_LONGEST_CAUSE = 200
_COMPILE_ID = re.compile(r"^\S*\d+/\d+\S*: ")
#: The guards by which a graph that was compiled for validation fails in any training step.
_OF_VALIDATION = re.compile(r"grad_mode|\.training\b")


class Compilations:
    """Hears `torch.compile` for the rest of a run. `in_step` says whether the model is training.

    torch calls it a recompilation whenever a function's code has been compiled before. That
    includes its first use in validation, and each layer of one class in the first step.
    """

    def __init__(self, run: MeasuredRun, in_step: Callable[[], bool]) -> None:
        self._run = run
        self._in_step = in_step
        self._modes: dict[object, set[bool]] = {}  # for each function, with gradients or without
        self._frames: list[tuple[CompiledFrame, bool]] = []
        if undo := run.guard.call("watching torch.compile", watch_compiler, self._hear):
            run.patches.on_undo(undo)

    def _hear(self, describe: Describe) -> None:
        recorder = self._run.recorder
        if recorder is not None and recorder.flops is not None:
            recorder.flops.has_compiled = True
        if recorder is not None and self._in_step():
            recorder.compiled()
            recorder.at_step_end(self._end_step)
            self._run.guard.call(COMPILATIONS, self._add, describe, recorder.steps)
        else:
            self._run.guard.call(COMPILATIONS, self._add, describe, None)

    def _add(self, describe: Describe, steps_done: int | None) -> None:
        frame = describe()
        # Code that is new to us, and not to torch, was compiled before the run: for training.
        modes = self._modes.get(frame.code, {True})
        is_again = bool(frame.failures) and frame.with_gradients in modes
        self._modes.setdefault(frame.code, set()).add(frame.with_gradients)
        if steps_done is not None:
            self._frames.append((frame, is_again and steps_done > 0))

    def _end_step(self, step: int) -> None:
        frames, self._frames = self._frames, []
        if frames and self._run.recorder is not None:
            named, is_again = max(frames, key=lambda entry: entry[1])
            time = sum(frame.seconds for frame, _ in frames)
            cause = _cause(named) if is_again else None
            self._run.recorder.compiled(Compilation(step, named.function, time, cause))


def _cause(frame: CompiledFrame) -> str:
    reasons = [_COMPILE_ID.sub("", failure.partition("\n")[0]) for failure in frame.failures]
    reason = min(reasons, key=lambda text: bool(_OF_VALIDATION.search(text)))
    return printable(reason.partition("  # ")[0].strip()[:_LONGEST_CAUSE]) or "a guard failed"
