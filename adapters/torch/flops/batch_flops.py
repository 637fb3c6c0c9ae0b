"""The FLOPs of each batch of a torch run. A few are counted as they run, and tell of the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from steptally.adapters.torch import private
from steptally.adapters.torch.flops.call_stack import top_level_owners
from steptally.adapters.torch.flops.counter import FlopCounter
from steptally.callbacks.flops.step_flops import FlopMeter
from steptally.callbacks.flops.table import FlopTable, Key
from steptally.callbacks.throughput.batch_sizes import ByLayout, outline

_NOT_COUNTING = contextlib.nullcontext()


class BatchFlops:
    """For each batch: `begin`, then its work inside `watching()`, once or more, then `end`."""

    def __init__(
        self, model: torch.nn.Module, meter: FlopMeter, may_count: Callable[[], bool]
    ) -> None:
        self._model = model
        self._meter = meter
        self._may_count = may_count
        self.table = FlopTable(meter.note)
        self._outline = ByLayout(outline).read
        self._key: Key | None = None
        self.counter: FlopCounter | None = None  #: None for a batch that is not counted
        self._held: FlopCounter | None = None
        self._first_node: int | None = None

    def begin(self, batch: Any) -> None:
        self._key = self.counter = None
        if self._meter.needs_counts:
            self._key, self._first_node = (None, self._outline(batch)), private.next_node()
            if self.table.wants(self._key) and self._may_count():
                self.counter = FlopCounter(top_level_owners(self._model))

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        counter = self.counter
        if counter is None or not self._may_count():
            return _NOT_COUNTING
        return counter if private.active_mode(FlopCounter) is None else _NOT_COUNTING

    def hold(self) -> None:
        """Like entering `watching()`, for work that no `with` block encloses."""
        if self._held is None and isinstance(counter := self.watching(), FlopCounter):
            self._held = counter.__enter__()  # type: ignore[no-untyped-call]

    def let_go(self) -> None:
        if (counter := self._held) is not None:
            self._held = None
            private.leave_mode(counter)

    def compiled(self) -> None:
        """The compiler makes autograd nodes of its own, which hide this batch's route."""
        self._first_node = None

    def end(self) -> None:
        key, counter = self._key, self.counter
        self._key = self.counter = None
        if key is None:
            return
        # The nodes that autograd made cost nothing to read, and differ where a GAN's halves take
        # turns or a layer has thawed.
        route = None if self._first_node is None else private.next_node() - self._first_node
        if counter is None:
            self._meter.add(self.table.estimate(key, route))
            return
        self._meter.counted(counter.opaque)
        if counter.fault is not None:
            raise counter.fault
        if counter.met_unknown_graph:
            self._meter.note(
                "a compiled graph was not read, as when it is from before the run. Its FLOPs are "
                "those of its library calls: without generated kernels, and with recomputation."
            )
        flops = counter.sum.flops()
        self.table.counted(key, route, flops)
        self._meter.add(flops)
