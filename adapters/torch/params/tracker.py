"""Keeps a torch run's parameter count and learning rates up to date, as its optimizers change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import torch
from torch.optim import Optimizer

from steptally.adapters.torch.params.count import Inventory, lazy_parameters, params_of
from steptally.counts import ParamCount, module_name, name_groups

#: An optimizer's index, and a group's within it.
Key = tuple[int, int]


class ParamTracker:
    """Keeps a run's parameter count and learning rates up to date.

    `optimizers` is a function, because a callback may replace them in the middle of a run.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        fetch: Callable[[Any], SupportsFloat | None],
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._fetch = fetch
        self.rates: dict[str, SupportsFloat] = {}
        self.takes_turns = len(optimizers()) > 1
        self._counted: object = None
        self._thawed: dict[int, set[int]] = {}
        #: For each group: the modules that it covers, and its name.
        self._groups: dict[Key, tuple[str, str]] = {}
        self._names: dict[Optimizer, list[str]] = {}

    def count(self, started: bool) -> ParamCount | None:
        """Count the parameters. Returns None if nothing has changed since the last count."""
        if not started and lazy_parameters(self._model):
            return None
        thawed, optimizers = self._thawed_ids(), self._optimizers()
        params = [param for optimizer in optimizers for param in params_of(optimizer)]
        flags = [(id(param), param.requires_grad or id(param) in thawed) for param in params]
        # Some sizes are settled only by the first step, so that one is always counted.
        state = (started, [len(optimizer.param_groups) for optimizer in optimizers], flags)
        if state == self._counted:
            return None
        self._counted = state
        inventory = Inventory(self._model, optimizers, thawed)
        return inventory.count(self._name(inventory))

    def _thawed_ids(self) -> set[int]:
        return set().union(*self._thawed.values())

    def _name(self, inventory: Inventory) -> list[str]:
        """Name the groups. One keeps its name and its curve while it covers the same modules."""
        covers = {g.key: g.name or module_name(g.paths) for g in inventory.groups}
        kept = {key: name for key, (was, name) in self._groups.items() if covers.get(key) == was}
        names = name_groups([(kept.get(g.key, g.name), g.paths) for g in inventory.groups])
        rates = {key: self.rates.get(name) for key, (_, name) in self._groups.items()}
        self._groups = {key: (covers[key], name) for key, name in zip(covers, names, strict=True)}
        optimizers = self._optimizers()
        self.takes_turns = len(optimizers) > 1
        self._names = {optimizer: [] for optimizer in optimizers}
        self.rates.clear()
        for key, (_, name) in self._groups.items():
            self._names[optimizers[key[0]]].append(name)
            if (rate := rates.get(key)) is not None:
                self.rates[name] = rate
        return names

    def watch_flags(self, optimizer: Optimizer) -> None:
        """Call before an update. A GAN's halves take turns being frozen, and both are trained."""
        self._thawed[id(optimizer)] = {id(p) for p in params_of(optimizer) if p.requires_grad}

    def read_rates(self, optimizer: Optimizer) -> bool:
        """Call before an update, since a scheduler has moved on by the end of the step.

        Returns True if the optimizer, or one of its groups, is new.
        """
        groups, names = optimizer.param_groups, self._names.get(optimizer)
        is_new = names is None or len(names) != len(groups)
        if names is None or is_new:
            if optimizer not in self._optimizers():
                return False
            self._name(Inventory(self._model, self._optimizers(), self._thawed_ids()))
            names = self._names[optimizer]
        for index, group in enumerate(groups):
            if type(rate := group.get("lr")) is float or (rate := self._fetch(rate)) is not None:
                self.rates[names[index]] = rate
        return is_new
