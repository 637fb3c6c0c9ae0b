"""The forms in which a script may hand over its models and optimizers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, ValuesView
from typing import Any

import torch
from torch.optim import Optimizer

from steptally.errors import ConfigError

Model = torch.nn.Module | Mapping[str, torch.nn.Module] | Sequence[torch.nn.Module]


def as_module(model: Model, caller: str) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    try:
        if isinstance(model, Mapping):
            return torch.nn.ModuleDict(model)
        if isinstance(model, list | tuple):
            return torch.nn.ModuleList(model)
        raise TypeError("it is no module")
    except (TypeError, KeyError) as error:
        raise ConfigError(
            f"{caller} got a {type(model).__name__} as its model: {error}. Pass a module, or a "
            "dict of modules by name, and then the optimizers."
        ) from error


def as_optimizers(optimizers: Sequence[Any], caller: str) -> list[Optimizer]:
    flat = [
        o
        for item in optimizers
        for o in (item if isinstance(item, list | tuple | ValuesView) else [item])
    ]
    for optimizer in flat:
        if not hasattr(optimizer, "param_groups"):
            raise ConfigError(
                f"{caller} got a {type(optimizer).__name__} where an optimizer belongs. Call it as "
                f"{caller}(model, optimizer, ...), with several models in a dict."
            )
    return flat
