"""What Accelerate, Fabric and DeepSpeed say about a loop, through the objects that they wrap."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from steptally.adapters.releases import require, unsupported
from steptally.adapters.torch import private
from steptally.budget import Budget
from steptally.callbacks.budget.batch_iterator import LoaderInfo
from steptally.errors import ConfigError


def stepped_by(optimizer: Any) -> Any:
    """The innermost optimizer. A wrapper runs no hooks, and may let a `step()` go by."""
    for name in ("optimizer", "optim", "base_optimizer"):
        inner = getattr(optimizer, name, None)
        if inner is not None and inner is not optimizer and hasattr(inner, "param_groups"):
            return stepped_by(inner)
    return optimizer


def is_deepspeeds(optimizer: Any) -> bool:
    """Say whether this is DeepSpeed's optimizer, also inside Accelerate's wrapper."""
    if "deepspeed" not in sys.modules:
        return False
    layers = (optimizer, getattr(optimizer, "optimizer", None))
    return any(type(layer).__module__.startswith("deepspeed.runtime") for layer in layers)


class Accumulating(NamedTuple):
    every: int
    carries: bool = False  #: on across the end of an epoch


def accumulation_of(
    model: Any, optimizers: Sequence[Any], loader: Any, stated: int | None
) -> Accumulating:
    """Return the batches in a step, and whether a step runs on across epochs.

    `stated` is the user's `accumulate=`, which only a loop that accumulates by hand needs.
    """
    found = Accumulating(1)
    states = [o.gradient_state for o in optimizers if hasattr(o, "gradient_state")]
    if states:
        # It knows of an epoch's end only from a loader that it has prepared.
        sees_the_end = states[0].sync_with_dataloader and hasattr(loader, "gradient_state")
        found = Accumulating(states[0].num_steps, not sees_the_end)
    elif callable(every := getattr(model, "gradient_accumulation_steps", None)):
        found = Accumulating(every(), carries=True)
    if found.every == 1:
        return Accumulating(stated or 1)
    if stated not in (None, found.every):
        raise ConfigError(
            f"accumulate={stated} is for accumulation by hand, and this script's "
            f"gradient_accumulation_steps is {found.every}. Remove accumulate=."
        )
    return found


def loader_info(loader: Any, budget: Budget | None) -> LoaderInfo:
    if not hasattr(loader, "gradient_state"):
        if budget is not None and type(loader).__name__ == "_FabricDataLoader":
            try:
                require(loader, [private.FABRIC_EPOCH])
            except AttributeError as error:
                raise unsupported(budget, "lightning", error) from error
        return LoaderInfo(set_epoch=functools.partial(private.set_fabric_epoch, loader))
    skip = functools.partial(sys.modules["accelerate"].skip_first_batches, loader)
    # Accelerate looks one batch ahead itself, and would end its step early if we did too.
    return LoaderInfo(skip=skip, at_end=lambda: bool(loader.end_of_dataloader))
