"""One call of `Trainer.train`: the Trainer's moments in, calls of the torch meter out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from steptally import names
from steptally.adapters.outputs import JobOutputs
from steptally.adapters.patches import Patches
from steptally.adapters.torch import distributed
from steptally.adapters.torch.meter import TorchMeter
from steptally.adapters.transformers import integrations, private
from steptally.budget import Budget
from steptally.callbacks.budget.loaders import batch_size_of
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.callbacks.guard import MEASURING, Guard
from steptally.callbacks.options import Options
from steptally.callbacks.throughput.batch_sizes import SIZES, reader_for
from steptally.position import BatchSize, Position, SavedState
from steptally.rows import Start

#: In `TrainerState.stateful_callbacks`, which goes into each checkpoint.
STATE_KEY = "steptally"


class Run:
    """The Trainer counts the steps and ends the run, so all of this is measuring.

    `after` are the callbacks that have yet to hear that training begins.
    """

    def __init__(
        self, trainer: Any, options: Options, guard: Guard, plan: StepCounter, after: Sequence[Any]
    ) -> None:
        self._trainer, self._guard, state = trainer, guard, trainer.state
        self._step_counter = StepCounter(Budget(steps=state.max_steps), plan.replicas)
        self._step_counter.plan([plan.shape])
        self._patches = Patches()
        self._size = BatchSize()
        self._reported: tuple[dict[str, float], int] = ({}, 0)
        loader = trainer.callback_handler.train_dataloader
        self._read_size = reader_for(options.batch_size_fn, batch_size_of(loader))
        cadences = {"steps": state.logging_steps, "epoch": plan.shape.steps}
        every = options.log_every or cadences.get(trainer.args.logging_strategy.value)
        options = dataclasses.replace(options, log_every=every)
        rank_store = distributed.rank_store(guard)
        outputs = JobOutputs(options, guard, rank_store, str(trainer.args.output_dir))
        self._budget = options.budget
        at = self._step_counter.position = self._restore(outputs)
        loggers = [self._keep_for_history, *integrations.loggers_of(trainer)]
        model, optimizers = trainer.model_wrapped, [trainer.optimizer]
        self.meter = TorchMeter(options, guard, outputs, model, optimizers, "transformers", loggers)
        self.is_open = True
        start = Start(at.steps, at.samples, at.tokens, plan.replicas, pauses_recur=True)
        self.meter.recorder.axis_from = 1
        self._measure(lambda meter: meter.start(start))
        self._patches.wrap(trainer, "get_batch_samples", self._fetch)
        self._patches.wrap(trainer, "training_step", self._train_on)
        for method in ("evaluate", "predict"):
            self._patches.wrap(trainer, method, partial(self._paused, names.VALIDATION))
        self._patches.wrap(trainer.callback_handler, "on_save", partial(self._paused, "on_save"))
        if rank_store.size > 1:
            self._patches.wrap(trainer, private.GATHER, self._gather)
        self._patches.wrap(trainer, private.SAVE, self._save)
        self._patches.wrap(trainer, private.EPOCH, self._epoch)
        self._patches.wrap(trainer, private.EVALUATE, self._close_on_error)
        self._patches.wrap(trainer.callback_handler, "on_epoch_begin", self._close_on_error)
        for callback in after:
            self._watch_beginning(callback)

    def _watch_beginning(self, callback: Any) -> None:
        """For that one call only, since a callback may put its attributes in a checkpoint."""
        patches = Patches()

        def begin(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            patches.undo()
            return self._close_on_error(original, *args, **kwargs)

        self._patches.on_undo(patches.undo)
        with contextlib.suppress(AttributeError, TypeError):  # it takes no new attribute
            patches.wrap(callback, "on_train_begin", begin)

    def _restore(self, outputs: JobOutputs) -> Position:
        state = self._trainer.state
        if state.global_step == 0:
            return Position()
        stored = state.stateful_callbacks.get(STATE_KEY)
        saved = stored and self._guard.call(
            "restoring the saved state", SavedState.from_dict, stored
        )
        if not saved or saved.position.steps != state.global_step:
            return Position(state.global_step, samples=None, tokens=None)
        outputs.run, outputs.attempt = saved.run, saved.attempt
        position: Position = saved.position
        return position

    def _measure(self, event: Callable[[TorchMeter], Any]) -> Any:
        return self._guard.call(MEASURING, event, self.meter) if self.is_open else None

    def span(
        self, name: str, pause: bool, parent: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        span = self._measure(lambda meter: meter.span(name, pause, parent))
        return span or contextlib.nullcontext()

    def _close_on_error(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException:
            self.close(completed=False)
            raise

    def _epoch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._measure(lambda meter: meter.recorder.look_closely())
        self._close_on_error(original, *args, **kwargs)
        # Now, because the integrations close ahead of us when training ends.
        if self._trainer.control.should_training_stop:
            self.close(completed=True)

    def _fetch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._measure(lambda meter: meter.load())
        batches = original(*args, **kwargs)
        self._measure(lambda meter: meter.loaded())
        return batches

    def _gather(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._measure(lambda meter: meter.recorder.lap(names.DATA))
        count = original(*args, **kwargs)
        self._measure(lambda meter: meter.recorder.lap(names.BARRIER))
        return count

    def _train_on(
        self, original: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        self._size = self._guard.call(SIZES, self._read_size, inputs) or BatchSize()
        self._measure(lambda meter: meter.begin_batch(inputs, trainer.accelerator.sync_gradients))
        loss = original(model, inputs, *args, **kwargs)
        # The losses of a step's batches are scaled so that they add up to the step's.
        self._measure(lambda meter: meter.log(loss, trainer.current_gradient_accumulation_steps))
        return loss

    def end_batch(self, ends_step: bool) -> None:
        self._guard.call("ending a batch", self.meter.leave_batch)
        self._step_counter.advance(self._size, ends_step=ends_step, ends_epoch=False)
        self._measure(lambda meter: meter.end_batch(self._size))
        if ends_step:
            self._measure(lambda meter: meter.end_step(self._step_counter.standing()))

    def _paused(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With several datasets `evaluate` calls itself, and a pause inside a pause adds nothing.
        with self.span(name, pause=True):
            return original(*args, **kwargs)

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.meter.outputs
        saved = SavedState(outputs.run, outputs.attempt, self._step_counter.position)
        self._trainer.state.stateful_callbacks[STATE_KEY] = saved.to_dict()
        return self._paused(names.CHECKPOINT, original, *args, **kwargs)

    def _keep_for_history(self, metrics: dict[str, float], step: int) -> None:
        self._reported = metrics, step

    def add_to_history(self, entry: dict[str, Any]) -> None:
        """Entries of our own would move the last one, which scripts read."""
        self.collect()
        if self._reported[1] == entry.get("step"):
            entry.update(self._reported[0])
            self._reported = ({}, 0)

    def collect(self) -> None:
        self._measure(lambda meter: meter.recorder.collect())

    def close(self, completed: bool) -> None:
        if self.is_open:
            self.is_open = False
            self._patches.undo()
            if self._step_counter.finished and (
                missed := self._step_counter.missed_samples(self._budget)
            ):
                self._guard.warn(missed)
            self._guard.call("closing the run", self.meter.close, completed)
