"""Follows a hand-written torch loop, with or without Fabric or Accelerate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steptally.accumulation import Accumulation
from steptally.adapters.loop import ActiveBatch, Loop
from steptally.adapters.outputs import JobOutputs
from steptally.adapters.patches import Patches
from steptally.adapters.torch import distributed, libraries
from steptally.adapters.torch.budget.updates import Updates
from steptally.adapters.torch.meter import TorchMeter
from steptally.budget import Budget
from steptally.callbacks.budget import loaders
from steptally.callbacks.budget.batch_iterator import BatchIterator
from steptally.callbacks.budget.loop_counter import CarryingCounter, EpochCounter, LoopCounter
from steptally.callbacks.guard import MEASURING, Guard
from steptally.callbacks.options import Options
from steptally.callbacks.rank_store import Numbers
from steptally.callbacks.throughput.batch_sizes import SIZES, reader_for
from steptally.errors import ConfigError
from steptally.position import BatchSize, Position, SavedState

_LAYOUT = "reading how the model is spread over the ranks"


class TorchLoop(Loop[TorchMeter]):
    """`replicas` is the user's word on the data-parallel size; `steps` were done before."""

    def __init__(
        self,
        options: Options,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        replicas: int | None,
        steps: int,
    ) -> None:
        self.guard = Guard()
        self._model, self._optimizers, self._replicas = model, optimizers, replicas
        self._accumulate = options.accumulate
        # The position behind the latest whole step.
        self._whole = Position(steps, samples=None, tokens=None) if steps else Position()
        super().__init__(options, self.guard, self._make_counter(options.budget, None))
        self._saved: SavedState | None = None
        self._outputs: JobOutputs | None = None
        self._read_size = reader_for(options.batch_size_fn, None)
        self._patches = Patches()
        self._updates: Updates | None = None

    def _make_counter(self, budget: Budget | None, data: Any) -> LoopCounter:
        at = self._whole
        replicas = (
            self._replicas
            or loaders.shares_of(data)
            or self.guard.call(_LAYOUT, distributed.data_parallel_size, self._model)
            or distributed.world_size()
        )
        every, carries = libraries.accumulation_of(
            self._model, self._optimizers, data, self._accumulate
        )
        counter: LoopCounter = EpochCounter(budget, replicas, every, at.steps)
        if carries:
            counter = CarryingCounter(budget, replicas, Accumulation(every), at.steps * every)
        counter.position = Position(at.steps, samples=at.samples, tokens=at.tokens)
        return counter

    def _open_feed(self, data: Any) -> BatchIterator:
        loader, guard = loaders.inside_bar(data), self.guard
        if self._feed is None:
            self.step_counter = self._make_counter(self.step_counter.budget, loader)
        self._read_size = reader_for(self._options.batch_size_fn, loaders.batch_size_of(loader))
        layout = libraries.layout_of(loader)
        feed = BatchIterator(
            data, layout, self._options, self.step_counter, guard, self._size_of, self._ask
        )
        feed.start()
        if self._updates is None:
            self._updates = Updates(len(self._optimizers), self._patches, guard, self._is_training)
        return feed

    def _ask(self, topic: str, mine: Numbers) -> list[Numbers]:
        team = self.guard.call(_LAYOUT, distributed.team_of, self._model) or ()
        self._rank_store = self._rank_store or distributed.rank_store(self.guard)
        return self._rank_store.agree(topic, mine, among=team, enough=self._replicas)

    def _is_training(self) -> bool:
        return not self._pauses

    def _is_evaluating(self, data: Any) -> bool:
        is_other = self._feed is not None and self._feed.data is not data
        return super()._is_evaluating(data) or (is_other and not torch.is_grad_enabled())

    def _size_of(self, batch: Any) -> BatchSize:
        options, size = self._options, None
        if self._measuring or options.dataset_size or (options.budget and options.budget.samples):
            size = self.guard.call(SIZES, self._read_size, batch)
        return size or BatchSize()

    def _open_outputs(self) -> JobOutputs:
        if self._outputs is None:
            self._outputs = JobOutputs(
                self._options, self.guard, distributed.rank_store(self.guard)
            )
            if self._saved is not None:
                self._outputs.run, self._outputs.attempt = self._saved.run, self._saved.attempt
        return self._outputs

    def _make_meter(self) -> TorchMeter:
        outputs = self._open_outputs()
        return TorchMeter(
            self._options,
            self.guard,
            outputs,
            self._model,
            self._optimizers,
            replicas=self._replicas,
        )

    def _begin_turn(self, turn: ActiveBatch) -> None:
        if self._updates is not None:
            self._updates.begin_batch()
        if self.meter is not None:
            self.guard.call(MEASURING, self.meter.begin_batch, turn.batch, turn.ends_step)

    def _was_trained_on(self, turn: ActiveBatch) -> bool:
        return not turn.ends_step or self._updates is None or self._updates.has_updated

    def _end_turn(self, turn: ActiveBatch, counted: bool) -> None:
        if self.meter is not None:
            self.guard.call("ending a batch", self.meter.leave_batch, counted)
        if counted and self._updates is not None:
            self._updates.end_batch(turn.ends_step, self.step_counter.position.steps + 1)

    def _end_step(self) -> None:
        self._whole = self.step_counter.position

    def state(self) -> SavedState:
        """As of the latest update, which in a step's last batch may be that step's."""
        position, turn = self._whole, self.turn
        if turn is not None and turn.ends_step and self._was_trained_on(turn):
            position = self.step_counter.after(turn.size, True, False)
        outputs = self._open_outputs()
        return SavedState(outputs.run, outputs.attempt, position)

    def restore(self, saved: SavedState) -> None:
        if self._feed is not None or self.closed:
            raise ConfigError(
                "The Tally's state was loaded after its batches began. Load it before "
                "tally.batches or tally.rounds."
            )
        if self._outputs is not None and self._outputs.run != saved.run:
            self.guard.note(
                "this attempt has a new run id: a phase began it before its state was loaded."
            )
        self._saved, self._whole = saved, saved.position
        self.step_counter = self._make_counter(self.step_counter.budget, None)

    def close(self, completed: bool) -> None:
        try:
            if self._updates is not None:
                self._updates.close()
            elif completed and self._optimizers:
                self.guard.note(
                    "no step was counted, since the loop never drew from tally.batches."
                )
            super().close(completed)
        finally:
            self._patches.undo()
            # A script may go on to free its model, and keep the tally for the summary.
            self._model, self._optimizers = torch.nn.Module(), ()
