"""Names the time in the body of a loop, from the backward passes and updates that it makes.

A stretch is named once it has ended: what led up to a backward pass was `forward`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from steptally import names
from steptally.adapters.patches import Patches
from steptally.adapters.torch.timing.backward import WaitMark, outside_graphs, wrap_shared
from steptally.callbacks.recorder import Recorder

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Phases:
    """It listens between `listen` and `stop`, in that thread.

    `meeting` is where ranks may wait for each other: WAIT at the end of backward, or BARRIER
    between that and the update, where a loop exchanges gradients by itself. `before_update` also
    hears whether the update has a closure.
    """

    def __init__(
        self,
        recorder: Recorder,
        patches: Patches,
        meeting: str | None,
        after_backward: Callable[[], None],
        before_update: Callable[[Optimizer, bool], None],
    ) -> None:
        self._recorder = recorder
        self._wait = WaitMark(recorder) if meeting == names.WAIT else None
        self._exchanges = meeting == names.BARRIER
        self._after_backward = after_backward
        self._before_update = before_update
        self._thread: int | None = None
        self._in_backward = self._has_seen_backward = False
        self._updates = 0  #: that are under way, as a subclass's step calls its base's
        self._first_part = False
        self.waits_after_update = False  #: as in an optimizer that then averages the weights
        # The body may be compiled, and must not take the recorder into its graph.
        for name in ("_enter_backward", "_leave_backward"):
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        self._turn_in_closure = torch.compiler.disable(self._turn_to)
        patches.on_undo(wrap_shared(torch.autograd, "backward", outside_graphs(self._backward)))
        before = register_optimizer_step_pre_hook(torch.compiler.disable(self._enter_update))
        after = register_optimizer_step_post_hook(torch.compiler.disable(self._leave_update))
        patches.on_undo(before.remove)
        patches.on_undo(after.remove)

    def begin_batch(self) -> None:
        self._first_part, self._updates = True, 0
        self._recorder.enter_range(names.FORWARD)
        self.listen()

    def end_batch(self) -> None:
        self.stop()
        waited = self.waits_after_update and self._has_seen_backward
        self._turn_to(names.BARRIER if waited else self._unnamed(), None)

    def listen(self) -> None:
        self._thread = threading.get_ident()

    def stop(self) -> None:
        self._thread = None

    @property
    def is_listening(self) -> bool:
        return self._thread == threading.get_ident() and not self._in_backward

    def _unnamed(self) -> str:
        """A backward pass that was compiled into the step cannot be told from the forward."""
        return names.OTHER if self._has_seen_backward else names.COMPUTE

    def _turn_to(self, ended: str, next_range: str | None) -> None:
        recorder = self._recorder
        recorder.lap(ended)
        if recorder.window is not None:
            if self._first_part or ended in (names.BACKWARD, names.OPTIMIZER):
                recorder.leave_range()
            if next_range is not None:
                recorder.enter_range(next_range)
        self._first_part = False

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        self._recorder.lap(names.FORWARD if self._first_part else names.OTHER)
        self._recorder.enter_range(names.TRANSFER)
        try:
            yield
        finally:
            self._recorder.leave_range()
            self._recorder.lap(names.TRANSFER)

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._enter_backward(args[0] if args else kwargs.get("tensors")):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            self._leave_backward()

    def _enter_backward(self, roots: Any) -> bool:
        if not self.is_listening:
            return False
        self._in_backward = self._has_seen_backward = True
        self._turn_to(names.FORWARD, names.BACKWARD)
        if self._wait is not None:
            self._wait.watch(roots)
        return True

    def _leave_backward(self) -> None:
        if self._wait is not None:
            self._wait.finish()
        self._turn_to(names.BACKWARD, None)
        self._in_backward = False
        self._after_backward()

    def _enter_update(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if not self.is_listening:
            return None
        self._updates += 1
        if self._updates > 1:
            return None
        # `args` begins with the optimizer.
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        self._before_update(optimizer, callable(given))
        if not callable(given):
            exchanged = self._exchanges and self._has_seen_backward
            self._turn_to(names.BARRIER if exchanged else self._unnamed(), names.OPTIMIZER)
            return None
        self._turn_to(names.OTHER, names.OPTIMIZER)
        if len(args) > 1:
            return (args[0], self._timed(given), *args[2:]), kwargs
        return args, {**kwargs, "closure": self._timed(given)}

    def _timed(self, given: Callable[..., Any]) -> Callable[..., Any]:
        def closure(*args: Any, **kwargs: Any) -> Any:  # the FLOP counter goes by this name
            self._turn_in_closure(names.OPTIMIZER, None)
            try:
                return given(*args, **kwargs)
            finally:
                self._turn_in_closure(self._unnamed(), names.OPTIMIZER)

        timed: Callable[..., Any] = outside_graphs(closure)
        return timed

    def _leave_update(self, *_: Any) -> None:
        if self.is_listening and self._updates:
            self._updates -= 1
            if not self._updates:
                self._turn_to(names.OPTIMIZER, None)
