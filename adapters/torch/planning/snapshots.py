"""Puts back what a pass on stand-ins changes: attributes, caches and random generators."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import torch

from steptally.adapters.torch import private

#: How far to follow references from the loss function, or out of a module.
_DEEPEST = 6
#: A longer container is the user's data, and would take long to search.
_LONGEST = 10_000
_CONTAINERS = (dict, list, set, deque)
_CACHE = type(functools.cache(len))


class Snapshot:
    """The Python state that can be reached from some objects. Leaving the context restores it.

    A module and its own containers are always restored. Any other object may be changing for its
    own reasons, in a logger's thread say, so it is restored only if it has taken in a stand-in.
    """

    def __init__(self, *roots: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self._saved: dict[int, tuple[Any, Any, bool]] = {}
        self._undo = contextlib.ExitStack()
        self._keep_global_generators()
        self._walk(roots)

    def _walk(self, roots: tuple[Any, ...]) -> None:
        seen: dict[int, Any] = {}
        # A module's parts go first, so that each is met as the module's and not by another way.
        queue = deque((root, 0, False) for root in roots)
        while queue:
            thing, depth, owned = queue.popleft()
            if id(thing) in seen or depth > _DEEPEST or isinstance(thing, torch.Tensor):
                continue
            seen[id(thing)] = thing
            if isinstance(thing, torch.nn.Module):
                self.modules.append(thing)
                queue.appendleft((vars(thing), 0, True))
                queue.append((inspect.getattr_static(thing, "forward", None), 1, False))
            elif not isinstance(thing, (*_CONTAINERS, tuple)):
                self._keep_generator(thing)
                depth += isinstance(thing, types.FunctionType)
                queue.extend((other, depth, False) for other in _referred_to(thing))
            elif owned or len(thing) <= _LONGEST:
                if not isinstance(thing, tuple):
                    self._saved[id(thing)] = (thing, _contents(thing), owned)
                add = queue.extendleft if owned else queue.extend
                add((item, depth + 1, owned) for item in _values(thing))

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            for container, contents, owned in self._saved.values():
                if owned or self._has_stand_in(container):
                    _refill(container, contents)

    def _has_stand_in(self, container: Any, depth: int = 0) -> bool:
        """Say whether a stand-in is in this, or in a container that has been put into it since."""
        for item in _values(container):
            if isinstance(item, (*_CONTAINERS, tuple)):
                is_new = id(item) not in self._saved and len(item) <= _LONGEST
                if is_new and depth < _DEEPEST and self._has_stand_in(item, depth + 1):
                    return True
            elif private.is_stand_in(item):
                return True
        return False

    def _keep_global_generators(self) -> None:
        self._keep_generator(torch.default_generator)
        self._undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            self._undo.callback(numpy.random.set_state, numpy.random.get_state())
        # Stand-ins draw nothing from a device's generator, but `torch.manual_seed` reaches it.
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                self._undo.callback(backend.set_rng_state_all, backend.get_rng_state_all())
            else:
                waiting = private.waiting_seeds(backend)
                self._undo.callback(_refill, waiting, _contents(waiting))
        if torch.backends.mps.is_available():
            self._undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())

    def _keep_generator(self, thing: Any) -> None:
        if isinstance(thing, torch.Generator):
            self._undo.callback(thing.set_state, thing.get_state())
        elif type(thing) is random.Random:
            self._undo.callback(thing.setstate, thing.getstate())
        elif type(thing).__module__.startswith("numpy.random") and hasattr(thing, "bit_generator"):
            self._undo.callback(setattr, thing.bit_generator, "state", thing.bit_generator.state)


def evict_stand_ins(alive: Sized) -> bool:
    """Empty each `functools.cache` that has kept a stand-in. False if any is still `alive`."""
    if len(alive):
        gc.collect()
    if len(alive):
        for cache in gc.get_objects():
            if type(cache) is _CACHE:
                held = gc.get_referents(cache)
                if any(map(private.is_stand_in, private.tensors_in(held))):
                    cache.cache_clear()
        gc.collect()
    return not len(alive)


def _referred_to(thing: Any) -> Iterator[Any]:
    """Return what the user's code can get at through a function or an object."""
    if isinstance(thing, types.MethodType):
        yield from (thing.__self__, thing.__func__)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, types.FunctionType):
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents
        yield thing.__defaults__
        if thing.__globals__.get("__name__", "").partition(".")[0] != "torch":
            yield from map(thing.__globals__.get, _names_in(thing.__code__))
    elif isinstance(thing, types.SimpleNamespace) or not _is_pythons(thing):
        with contextlib.suppress(TypeError):  # it has no attributes of its own
            yield vars(thing)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension, or an inner function
            yield from _names_in(constant)


def _is_pythons(thing: Any) -> bool:
    package = str(type(thing).__module__).partition(".")[0]
    return isinstance(thing, type | types.ModuleType) or package in sys.stdlib_module_names


def _values(container: Any) -> list[Any]:
    values = list(container.values() if isinstance(container, dict) else container)
    # A proxy whose object is gone raises at any question, even `isinstance`.
    return [value for value in values if type(value) not in weakref.ProxyTypes]


def _contents(container: Any) -> list[Any]:
    """A flat copy. That of a dict has its keys, and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return  # which also spares the containers that refuse any change
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
