"""Sums up what `torch.compile` did in a step, and tells a recompilation from a first one."""

from __future__ import annotations

import re

from steptally.adapters.torch.private import CompiledFrame, Describe
from steptally.rows import Compilation
from steptally.text import printable

_LONGEST_CAUSE = 200
_COMPILE_ID = re.compile(r"^\S*\d+/\d+\S*: ")
#: The guards by which a graph that was compiled for validation fails in any training step.
_OF_VALIDATION = re.compile(r"grad_mode|\.training\b")


class StepCompiles:
    """torch calls it a recompilation whenever a function's code has been compiled before.

    That includes its first use in validation, and each layer of one class in the first step.
    """

    def __init__(self) -> None:
        self._modes: dict[object, set[bool]] = {}  # for each function, with gradients or without
        self._frames: list[tuple[CompiledFrame, bool]] = []
        self._is_first_step = True

    def add(self, describe: Describe, in_step: bool) -> None:
        frame = describe()
        # Code that is new to us, and not to torch, was compiled before the run: for training.
        modes = self._modes.get(frame.code, {True})
        self._modes.setdefault(frame.code, set())
        is_again = bool(frame.failures) and frame.with_gradients in modes
        self._modes[frame.code].add(frame.with_gradients)
        if in_step:
            self._frames.append((frame, is_again and not self._is_first_step))

    def end_step(self, step: int) -> Compilation | None:
        self._is_first_step = False
        if not self._frames:
            return None
        frames, self._frames = self._frames, []
        named, is_again = max(frames, key=lambda entry: entry[1])
        time = sum(frame.seconds for frame, _ in frames)
        return Compilation(step, named.function, time, _cause(named) if is_again else None)


def _cause(frame: CompiledFrame) -> str:
    reasons = [_COMPILE_ID.sub("", failure.partition("\n")[0]) for failure in frame.failures]
    reason = min(reasons, key=lambda text: bool(_OF_VALIDATION.search(text)))
    return printable(reason.partition("  # ")[0].strip()[:_LONGEST_CAUSE]) or "a guard failed"
