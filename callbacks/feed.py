"""Draws a hand-written loop's batches from its data, pass after pass, until the budget is spent."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from steptally.budget import EpochShape
from steptally.callbacks import lengths, loaders
from steptally.callbacks.guard import Guard
from steptally.callbacks.loop_pacers import LoopPacer
from steptally.callbacks.options import Options
from steptally.callbacks.peers import Numbers, Peers
from steptally.errors import ConfigError
from steptally.position import BatchSize, Position

END: Any = object()


class Layout(NamedTuple):
    """What an adapter knows of a loader, beyond what `loaders` can see."""

    batches: int | None = None  #: in an epoch
    declared: bool = False  #: one pass over the loader may be longer or shorter than that
    sliceable: bool = False  #: `loader[n:]` is the same loader, less its first n batches
    set_epoch: Callable[[int], None] | None = None  #: where it keeps a count of its own
    skip: Callable[[int], Any] | None = None  #: gives it without its first batches
    at_end: Callable[[], bool] | None = None  #: whether the batch just drawn was its last


class Feed:
    """Its caller counts each batch in the pacer before it draws the next.

    Without a budget it makes one pass, and does nothing to the loader. `peers` are the ranks that
    must take the same steps.
    """

    def __init__(
        self,
        data: Any,
        layout: Layout,
        options: Options,
        pacer: LoopPacer,
        guard: Guard,
        size_of: Callable[[Any], BatchSize],
        peers: Peers | None = None,
    ) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__") or callable(data)):
            raise ConfigError(
                f"tally.batches got a {type(data).__name__}, which has no batches. Pass a list, "
                "a loader, or a function that returns an iterator."
            )
        self.data = data
        self._layout = layout
        self._options = options
        self._pacer = pacer
        self._guard = guard
        self._size_of = size_of
        self._pass: Iterator[Any] | None = None
        self._unused: list[Any] = []
        self._peers = peers
        self._own = EpochShape()
        self._heard: dict[Numbers, list[Numbers]] = {}

    def start(self) -> None:
        """Plan the run, and go to where an unbroken one would be."""
        pacer, options, budget = self._pacer, self._options, self._pacer.budget
        batch_size = loaders.batch_size_of(self.data)
        if batch_size is None and (options.dataset_size or (budget and budget.samples)):
            batch_size = self._size_of(self._peek()).samples
        after_a_pass = pacer.shape.batches is not None and pacer.position.batch > 0
        self.plan(batch_size)
        if budget is None:
            at, length = pacer.position, pacer.shape.batches
            resumed_in = pacer.batches // length if length else 0
            pacer.enter_epoch(max(at.epoch + after_a_pass, resumed_in))
            return
        # In samples, the plan is only a forecast until the seek has counted them.
        if pacer.batches and (budget.samples or not pacer.spent):
            self._seek()
            self.plan(batch_size)  # the totals so far may have become known
        if pacer.spent:
            self._guard.warn(pacer.nothing_to_train())
        elif (warning := loaders.unshuffled_head(budget, self.data)) is not None:
            self._guard.warn(warning)

    def plan(self, batch_size: int | None) -> None:
        """`batch_size` is that of a full batch on this process."""
        options, pacer = self._options, self._pacer
        batches, declared = lengths.epoch_length(
            self.data,
            options,
            batch_size,
            pacer.replicas,
            self._layout.batches,
            self._layout.declared,
        )
        regular = options.batch_size_fn is None
        samples = None
        in_samples = pacer.budget is not None and pacer.budget.samples is not None
        if in_samples and pacer.replicas > 1 and isinstance(self.data, list | tuple):
            sizes = [self._size_of(batch).samples for batch in self.data]
            samples = None if None in sizes else sum(filter(None, sizes)) * pacer.replicas
        elif batches and regular and (pacer.batches or in_samples):
            samples = loaders.samples_per_epoch(
                self.data, batches, pacer.replicas, options.dataset_size
            )
        full_batch = batch_size * pacer.replicas if batch_size else None
        self._own = EpochShape(batches, 1, full_batch, samples, declared)
        shape = self._agree()
        if batches == 0 and pacer.budget is not None:
            raise loaders.no_batches(pacer.budget)
        pacer.plan([shape], regular=regular)

    def _agree(self) -> EpochShape:
        budget = self._pacer.budget
        if self._peers is None or budget is None or self._pacer.replicas == 1:
            return self._own
        if (mine := lengths.numbers_of(self._own)) not in self._heard:
            self._heard[mine] = self._peers.agree(str(budget), mine)
        return lengths.common_shape(self._own, self._heard[mine], budget, self.data)

    def _peek(self) -> Any:
        self._pass = self._open(0)
        self._unused = list(itertools.islice(self._pass, 1))
        if not self._unused and self._pacer.budget is not None:
            raise loaders.no_batches(self._pacer.budget)
        return self._unused[0] if self._unused else None

    def _open(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        data = _iterable(self.data, epoch)
        if self._pacer.budget is not None:
            loaders.set_epoch(data, epoch)
            if hasattr(data, "set_epoch"):
                data.set_epoch(epoch)
            if self._layout.set_epoch is not None:
                self._layout.set_epoch(epoch)
        if skip and self._layout.sliceable:
            data, skip = data[skip:], 0
        elif skip and loaders.skip_batches(data, epoch, skip):
            skip = 0
        elif skip and self._layout.skip is not None:
            data, skip = self._layout.skip(skip), 0
        return itertools.islice(data, skip, None)

    def _seek(self) -> None:
        pacer, shape = self._pacer, self._pacer.shape
        done, steps = pacer.batches, pacer.position.steps
        if isinstance(self.data, Iterator):
            return self._guard.note("the data is an iterator, so it went on from where it stood.")
        if loaders.shuffles_anew(self.data) and shape.batches and done % shape.batches:
            self._guard.warn(
                "the run resumes within an epoch, but its loader shuffles anew, so some samples "
                "repeat and others are left out. Use steptally.EpochSampler as its sampler."
            )
        # Reading the data again finds its ends and its totals. For a list that costs nothing.
        must_count = pacer.budget and pacer.budget.samples and shape.samples is None
        has_epochs = shape.batches and (_takes_epoch(self.data) or not shape.declared)
        if must_count or isinstance(self.data, list | tuple):
            return self._replay(done)
        if has_epochs and shape.batches:
            epoch, batch = divmod(done, shape.batches)
        elif self._layout.sliceable and loaders.length_of(self.data) is None:  # endless
            epoch, batch = 0, done
        else:
            return self._replay(done)
        samples, tokens = pacer.position.samples, pacer.position.tokens
        if samples is None and shape.samples is not None and shape.batch_size is not None:
            samples = epoch * shape.samples + batch * shape.batch_size
        pacer.position = Position(steps, epoch, batch, samples=samples, tokens=tokens)
        self._pass, self._unused = self._open(epoch, batch), []
        return None

    def _replay(self, batches: int) -> None:
        pacer, steps = self._pacer, self._pacer.position.steps
        pacer.position, pacer.batches = Position(), 0
        while pacer.batches < batches or pacer.position.steps < steps:
            pacer.count(self._size_of(self._next()), self.ends_pass())

    def ends_pass(self) -> bool:
        """Whether the batch just drawn is a last one that only the data itself can show."""
        pacer = self._pacer
        if not pacer.has_short_steps or pacer.shape.batches or self._pass is None:
            return False
        if self._layout.at_end is not None:
            return self._layout.at_end()
        if pacer.replicas > 1:  # the ranks' data may end apart, and their steps must not
            return False
        self._unused = self._unused or list(itertools.islice(self._pass, 1))
        return not self._unused

    def put_back(self, batch: Any) -> None:
        """The loop was left before it trained on this batch."""
        self._unused.append(batch)

    def draw(self) -> Any:
        """The next batch, or END."""
        return END if self._pacer.spent else self._next()

    def _next(self) -> Any:
        if self._unused:
            return self._unused.pop()
        pacer, budget = self._pacer, self._pacer.budget
        while True:
            if self._pass is None:
                self._pass = self._open(pacer.position.epoch)
            if (batch := next(self._pass, END)) is not END:
                return batch
            at, self._pass = pacer.position, None
            if budget is None:
                return END
            if at.batch == 0 or isinstance(self.data, Iterator):
                instead = "a list, a loader, or a function that returns a new iterator"
                raise loaders.ran_out(budget, at.steps, instead)
            length = self._own.batches
            repeats = self._layout.declared and self._layout.batches == length
            if at.epoch == 0 and length not in (None, at.batch) and not repeats:
                self._guard.warn(loaders.wrong_length(at.batch, length))
            pacer.enter_epoch(at.epoch + 1)


def one_pass(data: Any) -> Iterator[Any]:
    """The batches of data that is no part of the run."""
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
