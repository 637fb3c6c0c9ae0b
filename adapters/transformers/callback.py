"""The callback that a script with a Hugging Face Trainer names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

from steptally.adapters.options import read_options
from steptally.adapters.patches import Patches
from steptally.adapters.torch.callback_spans import CallbackSpans, Span
from steptally.adapters.transformers import private, step_budget
from steptally.adapters.transformers.hooks import Run
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.callbacks.guard import FOLLOWING, MEASURING, Guard
from steptally.callbacks.options import BatchSizeFn, Out, Sync
from steptally.callbacks.recorder import Recorder
from steptally.errors import ConfigError


class Tally(CallbackSpans, TrainerCallback):
    """Counts parameters and FLOPs, times steps, and gives the Trainer its budget, if it has one.

        Trainer(model, args, train_dataset=data, callbacks=[Tally(epochs=1.2)]).train()

    It logs the canonical metrics under `tally/`, to the `report_to` integrations and to
    `state.log_history`, every `logging_steps` and at the end. Without a budget it only measures.
    The options are those of `steptally.adapters.torch.Tally`, and docs/options.md lists them.
    """

    def __init__(
        self,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        samples: int | None = None,
        accumulate: int | None = None,
        dataset_size: int | None = None,
        batches_per_epoch: int | None = None,
        out: Out = None,
        loggers: Any = None,
        log_every: int | None = None,
        sync: Sync = "deferred",
        batch_size_fn: BatchSizeFn | None = None,
        flops_per_step: float | None = None,
        peak_tflops: float | None = None,
        gradient_norm: bool = False,
        profile: tuple[int, int] | None = None,
        verbose: bool = True,
    ) -> None:
        self._options = read_options(locals())
        super().__init__()
        self._guard = Guard()
        self._run: Run | None = None
        self._aggregator: Aggregator | None = None
        self._steps = 0

    def summary(self) -> dict[str, Any]:
        """The canonical metrics of the current or latest run, with `steps` and `notes`."""
        if self._run is not None:
            self._run.collect()
        if self._aggregator is None or MEASURING in self._guard.failed:
            return {"steps": self._steps, "notes": list(self._guard.notes)}
        return self._aggregator.summary()

    def _open_span(self, recorder: Recorder, name: str, pause: bool, parent: str | None) -> Span:
        return self._run.span(name, pause, parent) if self._run else contextlib.nullcontext()

    def _recorder(self) -> Recorder | None:
        return self._run.meter.recorder if self._run and self._run.is_open else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and no tie to a run."""
        return {**vars(self), "_run": None, "_aggregator": None}

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No later hook comes before the Trainer has made its learning rate schedule.
        if self._options.budget is not None:
            trainer, patches = private.calling_trainer(), Patches()
            patches.wrap(trainer, "set_initial_training_values", partial(self._plan, trainer))
            patches.wrap(trainer, private.EPOCH, partial(self._unless_spent, trainer))

    def _plan(self, trainer: Any, original: Callable[..., Any], args: Any, loader: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return original(args, loader)
        return step_budget.with_budget(trainer, self._options, original, args, loader)

    def _unless_spent(self, trainer: Any, original: Callable[..., Any], /, **kwargs: Any) -> None:
        """Resumed at its end within an epoch, the Trainer would take one more step."""
        is_spent = trainer.state.global_step >= trainer.state.max_steps
        if is_spent and self in trainer.callback_handler.callbacks:
            trainer.control.should_training_stop = True
        else:
            original(**kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(completed=False)  # an earlier attempt, as with auto_find_batch_size
        self._guard = guard = Guard(budgeted=self._options.budget is not None)
        self._aggregator, self._steps = None, state.global_step
        trainer = guard.follow(private.calling_trainer)
        planned = guard.follow(
            step_budget.make_plan, trainer, kwargs["train_dataloader"], self._options
        )
        if planned is not None and planned.finish is not None:
            self._enforce(planned, planned.finish.step, state)
        if guard.may_measure() and FOLLOWING not in guard.failed:
            self._run = guard.call(MEASURING, self._open_run, trainer, planned)
            self._aggregator = self._run.meter.aggregator if self._run else None

    def _open_run(self, trainer: Any, planned: StepCounter) -> Run:
        callbacks = trainer.callback_handler.callbacks
        after = callbacks[callbacks.index(self) + 1 :] if self in callbacks else []
        return Run(trainer, self._options, self._guard, planned, after)

    def _enforce(self, planned: StepCounter, steps: int, state: Any) -> None:
        if steps != state.max_steps:
            text = (
                f"{planned.budget} is {steps} steps, but the Trainer has made its schedule for "
                f"{state.max_steps}. Pass the Tally in Trainer(callbacks=[...]), not add_callback."
            )
            if steps > state.max_steps:
                raise ConfigError(text)
            self._guard.warn(text)
            state.max_steps = steps
        if state.global_step >= steps:
            self._guard.warn(planned.nothing_to_train())

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is not None:
            self._run.end_batch(ends_step=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps = state.global_step
        if self._run is not None:
            self._run.end_batch(ends_step=True)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        entry = state.log_history[-1] if state.log_history else {}
        if self._run is not None and ("loss" in entry or "train_loss" in entry):
            self._run.add_to_history(entry)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._run
        if self._options.budget is not None and state.global_step < state.max_steps:
            self._guard.note(f"the Trainer stopped before it reached {self._options.budget}.")
        self._close(completed=True)
        if run is not None:
            with tqdm.external_write_mode():  # the Trainer's bar is still open
                self._guard.call(MEASURING, run.meter.outputs.print_summary, run.meter.aggregator)

    def _close(self, completed: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close(completed)
