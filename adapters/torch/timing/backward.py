"""Hears of backward passes, and of the moment in one from which a rank only waits for others.

torch has no hook at the borders of a backward pass, and hooks on the model make compiled code
recompile. So `torch.autograd.backward`, which `Tensor.backward` calls, is wrapped while runs last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from steptally import names
from steptally.adapters.patches import Around
from steptally.adapters.torch import private
from steptally.callbacks.recorder import Recorder


def wrap_shared(owner: Any, name: str, around: Around) -> Callable[[], None]:
    """Route a function of torch's through `around`. Returns the undo, for use in any order."""
    original, active = getattr(owner, name), True
    while getattr(original, "is_idle", bool)():
        original = original.inner

    # With an earlier wrapper's attributes, torch 2.10 would take this one for it, and drop it.
    @functools.wraps(original, updated=())
    def routed(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    wrapper = private.outside_graphs(routed, recursive=False)
    wrapper.is_idle, wrapper.inner = lambda: not active, original

    def undo() -> None:
        nonlocal active
        active = False
        while getattr(current := getattr(owner, name), "is_idle", bool)():
            setattr(owner, name, current.inner)

    setattr(owner, name, wrapper)
    return undo


class WaitMark:
    """Ends a lap where this rank has its gradients, before DDP waits for their all-reduce."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hook: Any = None
        self._waiting = False
        self.watch = private.outside_graphs(self._watch)  #: before a backward pass, with its loss
        self.finish = private.outside_graphs(self._finish)  #: after it

    def _watch(self, roots: Any) -> None:
        self._hook = self._recorder.guard.call("timing the wait", self._register, roots)

    def _register(self, roots: Any) -> Any:
        first = roots[0] if isinstance(roots, Sequence) and roots else roots
        node = None if private.compiles_backward() else getattr(first, "grad_fn", None)
        return node and node.register_prehook(self._queue)

    def _queue(self, _: Any) -> None:
        self._recorder.guard.call("timing the wait", private.after_last_node, self._mark)

    def _mark(self) -> None:
        self._waiting = True
        self._recorder.lap(names.BACKWARD)

    def _finish(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        if self._waiting:
            self._recorder.lap(names.WAIT)
        self._hook, self._waiting = None, False
