"""Makes the progress bar end where the budget does."""

from __future__ import annotations

from typing import Any

from steptally.adapters.lightning import private
from steptally.adapters.patches import Patches
from steptally.callbacks.budget.step_counter import StepCounter


def show_true_end(bar: Any, patches: Patches, counter: StepCounter) -> None:
    """Make the progress bar end where the budget does.

    Every bar reads `total_train_batches`. It is a property, so only a subclass can change it.
    """
    plain: Any = type(bar)

    def total(self: Any) -> float:
        return counter.batches_in_epoch() or float("inf")

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # pickle cannot find the subclass by its name, and a copy has no use for it.
        return object.__new__, (plain,), *plain.__reduce_ex__(self, protocol)[2:]

    members = {"total_train_batches": property(total), "__reduce_ex__": reduce}
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    patches.assign(bar, "__class__", type(plain.__name__, (plain,), members | names))


def refresh_total(trainer: Any, total: int | None) -> None:
    """The bars read their total when an epoch starts, which a run resumed within one skips."""
    bar = trainer.progress_bar_callback
    if getattr(bar, "train_progress_bar_id", None) is not None:
        bar.progress.update(bar.train_progress_bar_id, total=total)
    elif (tqdm_bar := private.open_tqdm_bar(trainer)) is not None:
        tqdm_bar.total = total
