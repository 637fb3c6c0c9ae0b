"""Hears of backward passes, and of the moment in one from which a rank only waits for others.

torch has no hook at the borders of a backward pass, and hooks on the model make compiled code
recompile. So `torch.autograd.backward`, which `Tensor.backward` calls, is wrapped while runs last.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from steptally.adapters.patches import Around
from steptally.adapters.torch import private


def wrap_shared(owner: Any, name: str, around: Around) -> Callable[[], None]:
    """Route a function of torch's through `around`. Returns the undo, for use in any order."""
    original, active = getattr(owner, name), True
    while getattr(original, "is_idle", bool)():
        original = original.inner

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    wrapper = outside_graphs(routed)
    wrapper.is_idle, wrapper.inner = lambda: not active, original

    def undo() -> None:
        nonlocal active
        active = False
        while getattr(current := getattr(owner, name), "is_idle", bool)():
            setattr(owner, name, current.inner)

    setattr(owner, name, wrapper)
    return undo


def outside_graphs(function: Callable[..., Any]) -> Any:
    """The compiler leaves this function alone, and goes on with those that it calls."""
    return torch.compiler.disable(function, recursive=False)


@contextlib.contextmanager
def after_own_gradients(roots: Any, callback: Callable[[], None]) -> Iterator[None]:
    """Around a backward pass: calls back once it has run, before DDP waits for its all-reduce."""
    first = roots[0] if isinstance(roots, Sequence) and roots else roots
    node = None if private.compiles_backward() else getattr(first, "grad_fn", None)
    hook = node and node.register_prehook(lambda _: private.after_last_node(callback))
    try:
        yield
    finally:
        if hook:
            hook.remove()
