"""The optimizers of a loop, which may make new ones: to thaw layers, or in each round."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steptally.adapters.torch.libraries import stepped_by
from steptally.adapters.torch.params.count import params_of


class Optimizers:
    def __init__(self, model: torch.nn.Module, given: Sequence[Optimizer]) -> None:
        self._model = model
        self.by_inner = {id(stepped_by(optimizer)): optimizer for optimizer in given}
        self._all = tuple(self.by_inner.values())
        self._replaced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self) -> Sequence[Optimizer]:
        return self._all

    def find(self, stepping: Optimizer) -> Optimizer | None:
        """The known optimizer that this one is, or wraps, or is wrapped in."""
        return self.by_inner.get(id(stepping)) or self.by_inner.get(id(stepped_by(stepping)))

    def adopt(self, new: Optimizer) -> bool:
        """Add a new optimizer of the model's, in place of those that had any of its parameters."""
        if not self.by_inner or new in self._strangers:
            return False
        held = set(map(id, params_of(new)))
        if held.isdisjoint(map(id, self._model.parameters())):
            self._strangers.add(new)
            return False
        if new not in self._replaced:  # or the two take turns
            for key, old in list(self.by_inner.items()):
                if not held.isdisjoint(map(id, params_of(old))):
                    self._replaced.add(stepped_by(self.by_inner.pop(key)))
        self.by_inner[id(stepped_by(new))] = new
        self._all = tuple(self.by_inner.values())
        return True
