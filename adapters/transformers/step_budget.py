"""A budget, as the number of steps for which the Trainer makes its schedule."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from steptally.adapters.torch import distributed
from steptally.budget import EpochShape
from steptally.callbacks.budget import epoch_length, loaders
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.callbacks.options import Options
from steptally.errors import ConfigError

_UNSET_EPOCHS = 3


def make_plan(trainer: Any, loader: Any, options: Options) -> StepCounter:
    """Plan the run. The result's `finish` is the budget's last step, if there is a budget."""
    accumulate = trainer.args.gradient_accumulation_steps
    if options.accumulate not in (None, accumulate):
        raise ConfigError(
            f"accumulate={options.accumulate} is not for a Trainer, and this one accumulates "
            f"{accumulate}. Remove it, and pass gradient_accumulation_steps={options.accumulate}."
        )
    replicas = loaders.shares_of(loader) or distributed.data_parallel_size(trainer.model_wrapped)
    size = loaders.batch_size_of(loader)
    batches, _ = epoch_length.epoch_length(loader, options, size, replicas)
    if batches == 0 and options.budget is not None:
        raise loaders.no_batches(options.budget)
    samples = batches and loaders.samples_per_epoch(loader, batches, replicas, options.dataset_size)
    counter = StepCounter(options.budget, replicas)
    counter.plan(
        [EpochShape(batches, accumulate, size and size * replicas, samples, declared=True)]
    )
    if options.budget is not None and counter.finish is None:
        raise ConfigError(
            f"{options.budget} needs a fixed batch size, since the Trainer plans its steps up "
            "front. Pass steps=."
        )
    return counter


def with_budget(
    trainer: Any, options: Options, original: Callable[..., Any], args: Any, loader: Any
) -> Any:
    """Stands in for `set_initial_training_values`, whose last result is the number of steps."""
    finish = make_plan(trainer, loader, options).finish
    assert finish is not None
    limit = "max_steps" if args.max_steps > 0 else "num_train_epochs"
    is_set = args.max_steps > 0 or args.num_train_epochs != _UNSET_EPOCHS
    if is_set and original(args, loader)[-1] < finish.step:
        raise ConfigError(
            f"{limit}={getattr(args, limit)} would end the run before its budget of "
            f"{options.budget}, which is {finish.step} steps. Remove {limit}, or raise it."
        )
    args = copy.copy(args)
    args.max_steps = finish.step
    return original(args, loader)
