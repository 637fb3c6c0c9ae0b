"""Draws a hand-written loop's batches from its data, pass after pass, until the budget is spent."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from steptally.budget import EpochShape
from steptally.callbacks.budget import epoch_length, loaders
from steptally.callbacks.budget.loop_counter import LoopCounter
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Options
from steptally.callbacks.rank_store import Numbers
from steptally.errors import ConfigError
from steptally.position import BatchSize, Position

END: Any = object()


class LoaderInfo(NamedTuple):
    """What an adapter knows of a loader, beyond what `loaders` can see."""

    batches: int | None = None  #: in an epoch
    declared: bool = False  #: one pass over the loader may be longer or shorter than that
    sliceable: bool = False  #: `loader[n:]` is the same loader, less its first n batches
    set_epoch: Callable[[int], None] | None = None  #: where it keeps a count of its own
    skip: Callable[[int], Any] | None = None  #: gives it without its first batches
    at_end: Callable[[], bool] | None = None  #: whether the batch just drawn was its last


class BatchIterator:
    """Draws the batches. Its caller counts each in the step counter before it draws the next.

    Without a budget it makes one pass, and does nothing to the loader. `ask` gives the numbers
    of all the ranks that must take the same steps.
    """

    def __init__(
        self,
        data: Any,
        layout: LoaderInfo,
        options: Options,
        counter: LoopCounter,
        guard: Guard,
        size_of: Callable[[Any], BatchSize],
        ask: Callable[[str, Numbers], list[Numbers]],
    ) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__") or callable(data)):
            raise ConfigError(
                f"tally.batches got a {type(data).__name__}, which has no batches. Pass a list, "
                "a loader, or a function that returns an iterator."
            )
        self.data = data
        self._loader = loaders.inside_bar(data)
        self._layout = layout
        self._options = options
        self._step_counter = counter
        self._guard = guard
        self._size_of = size_of
        self._pass: Iterator[Any] | None = None
        self._unused: list[Any] = []
        self._ask = ask
        self._own = EpochShape()
        self._heard: list[Numbers] | None = None

    def start(self) -> None:
        """Plan the run, and go to where an unbroken one would be."""
        counter, options, budget = self._step_counter, self._options, self._step_counter.budget
        batch_size = loaders.batch_size_of(self._loader)
        in_samples = budget is not None and budget.samples is not None
        if in_samples and options.batch_size_fn is not None and counter.replicas > 1:
            batch_size = None  # the plan cannot be corrected later, so it needs the user's unit
        if batch_size is None and (options.dataset_size or in_samples):
            batch_size = self._size_of(self._peek()).samples
        after_a_pass = counter.shape.batches is not None and counter.position.batch > 0
        self.plan(batch_size)
        if budget is None:
            return self._enter_pass(after_a_pass)
        if loaders.skipped_batches(self._loader):
            raise ConfigError(
                f"Under {budget}, tally.batches finds the right batch itself. Pass it the whole "
                "loader, and not the result of skip_first_batches."
            )
        # In samples, the plan is only a forecast until the seek has counted them.
        if counter.batches and (budget.samples or not counter.spent):
            self._seek()
            self.plan(batch_size)  # the totals so far may have become known
        if counter.spent:
            self._guard.warn(counter.nothing_to_train())
        elif (warning := loaders.unshuffled_head(budget, self._loader)) is not None:
            self._guard.warn(warning)

    def _enter_pass(self, after_a_pass: bool) -> None:
        counter, shape = self._step_counter, self._step_counter.shape
        at = counter.position
        is_first = not (at.epoch or at.batch)
        resumed_in = counter.batches // shape.batches if is_first and shape.batches else 0
        counter.enter_epoch(at.epoch + after_a_pass + resumed_in)
        if skipped := loaders.skipped_batches(self._loader):
            steps = skipped // shape.accumulate
            counter.position = counter.position._replace(batch=skipped, epoch_steps=steps)

    def plan(self, batch_size: int | None) -> None:
        """Plan the run's steps. `batch_size` is that of a full batch on this process."""
        options, counter = self._options, self._step_counter
        batches, declared = epoch_length.epoch_length(
            self._loader,
            options,
            batch_size,
            counter.replicas,
            self._layout.batches,
            self._layout.declared,
        )
        if batches is not None:
            batches += loaders.skipped_batches(self._loader)
        regular = options.batch_size_fn is None
        samples = None
        in_samples = counter.budget is not None and counter.budget.samples is not None
        if in_samples and counter.replicas > 1 and isinstance(self._loader, list | tuple):
            sizes = [self._size_of(batch).samples for batch in self._loader]
            samples = None if None in sizes else sum(filter(None, sizes)) * counter.replicas
        elif batches and regular and (counter.batches or in_samples):
            samples = loaders.samples_per_epoch(
                self._loader, batches, counter.replicas, options.dataset_size
            )
        full_batch = batch_size * counter.replicas if batch_size else None
        self._own = EpochShape(batches, 1, full_batch, samples, declared)
        shape = self._agree()
        if batches == 0 and counter.budget is not None:
            raise loaders.no_batches(counter.budget)
        counter.plan([shape], regular=regular)

    def _agree(self) -> EpochShape:
        """The ranks compare once, so that none can be left asking alone."""
        counter, budget, own = self._step_counter, self._step_counter.budget, self._own
        if budget is None or counter.replicas == 1:
            return own
        by_length = (
            budget.steps is None or counter.has_short_steps or loaders.sharding_of(self._loader)
        )
        if not by_length or loaders.splits_evenly(self._loader):
            return own
        if self._heard is None:
            heard = self._ask(f"loader's length for {budget}", mine := epoch_length.numbers_of(own))
            self._heard = [] if set(heard) == {mine} else heard
        shape = epoch_length.looping_shape(own, self._heard, budget, self._loader)
        epoch_length.remark_on(self._heard, self._guard)
        return shape

    def _peek(self) -> Any:
        self._pass = self._open(0)
        self._unused = list(itertools.islice(self._pass, 1))
        if not self._unused and self._step_counter.budget is not None:
            raise loaders.no_batches(self._step_counter.budget)
        return self._unused[0] if self._unused else None

    def _open(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        data = _iterable(self.data, epoch)
        loader = loaders.inside_bar(data)
        if self._step_counter.budget is not None:
            loaders.set_epoch(loader, epoch)
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            if self._layout.set_epoch is not None:
                self._layout.set_epoch(epoch)
        if skip and self._layout.sliceable:
            data, skip = loader[skip:], 0
        elif skip and loaders.skip_batches(loader, epoch, skip):
            skip = 0
        elif skip and self._layout.skip is not None:
            data, skip = self._layout.skip(skip), 0
        return itertools.islice(data, skip, None)

    def _seek(self) -> None:
        counter, shape = self._step_counter, self._step_counter.shape
        done, steps = counter.batches, counter.position.steps
        if isinstance(self._loader, Iterator):
            return self._guard.note("the data is an iterator, so it went on from where it stood.")
        if loaders.shuffles_anew(self._loader) and shape.batches and done % shape.batches:
            self._guard.warn(
                "the run resumes within an epoch, but its loader shuffles anew, so some samples "
                "repeat and others are left out. Use steptally.EpochSampler as its sampler."
            )
        # Reading the data again finds its ends and its totals. For a list that costs nothing.
        must_count = counter.budget and counter.budget.samples and shape.samples is None
        has_epochs = shape.batches and (_takes_epoch(self._loader) or not shape.declared)
        if must_count or isinstance(self._loader, list | tuple):
            return self._replay(done)
        if has_epochs and shape.batches:
            epoch, batch = divmod(done, shape.batches)
        elif self._layout.sliceable and loaders.length_of(self._loader) is None:  # endless
            epoch, batch = 0, done
        else:
            return self._replay(done)
        samples, tokens = counter.position.samples, counter.position.tokens
        if samples is None and shape.samples is not None and shape.batch_size is not None:
            samples = epoch * shape.samples + batch * shape.batch_size
        counter.position = Position(steps, epoch, batch, samples=samples, tokens=tokens)
        self._pass, self._unused = self._open(epoch, batch), []
        return None

    def _replay(self, batches: int) -> None:
        counter, steps = self._step_counter, self._step_counter.position.steps
        counter.rewind()
        while counter.batches < batches or counter.position.steps < steps:
            counter.count(self._size_of(self.draw()), counter.next_ends_step(self.ends_pass()))

    def ends_pass(self) -> bool:
        """Whether the batch just drawn is a last one that only the data itself can show."""
        counter = self._step_counter
        if not counter.has_short_steps or counter.shape.batches or self._pass is None:
            return False
        if self._layout.at_end is not None:
            return self._layout.at_end()
        if counter.replicas > 1:  # the ranks' data may end apart, and their steps must not
            return False
        self._unused = self._unused or list(itertools.islice(self._pass, 1))
        return not self._unused

    def put_back(self, batch: Any) -> None:
        """The loop was left before it trained on this batch."""
        self._unused.append(batch)

    def draw(self) -> Any:
        """Return the next batch. Without a budget, return END once the data has ended."""
        if self._unused:
            return self._unused.pop()
        counter, budget = self._step_counter, self._step_counter.budget
        while True:
            if self._pass is None:
                self._pass = self._open(counter.position.epoch)
            if (batch := next(self._pass, END)) is not END:
                return batch
            at, self._pass = counter.position, None
            if budget is None:
                return END
            if at.batch == 0 or isinstance(self._loader, Iterator):
                instead = "a list, a loader, or a function that returns a new iterator"
                raise loaders.ran_out(budget, at.steps, instead)
            length = self._own.batches
            repeats = self._layout.declared and self._layout.batches == length
            if at.epoch == 0 and length not in (None, at.batch) and not repeats:
                self._guard.warn(loaders.wrong_length(at.batch, length))
            counter.enter_epoch(at.epoch + 1)


def one_pass(data: Any) -> Iterator[Any]:
    """Iterate once over data that is no part of the run."""
    return itertools.islice(_iterable(data, 0), None)


def _is_function(data: Any) -> bool:
    return callable(data) and not isinstance(data, Iterable)


def _iterable(data: Any, epoch: int) -> Any:
    if not _is_function(data):
        return data
    return data(epoch) if _takes_epoch(data) else data()


def _takes_epoch(data: Any) -> bool:
    if not _is_function(data):
        return False
    try:
        parameters = inspect.signature(data).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return any(p.kind in positional and p.default is p.empty for p in parameters)
