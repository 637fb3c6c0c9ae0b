"""Sizes the batches of a JAX loop, which may be split over devices, or span processes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from steptally.adapters.jax import trees
from steptally.adapters.jax.models import Model
from steptally.adapters.jax.wrapped_step import StepFunctionInfo
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import BatchSizeFn
from steptally.callbacks.throughput.batch_sizes import (
    SIZES,
    BatchReader,
    ByLayout,
    array_shapes,
    size_from,
)
from steptally.position import BatchSize


class BatchSizes:
    """Sizes this process's share of each batch. Unless sizes are `wanted`, they are unknown."""

    def __init__(
        self, model: Model, batch_size_fn: BatchSizeFn | None, guard: Guard, wanted: bool
    ) -> None:
        self._wanted = wanted
        self._model = model
        self._batch_size_fn = batch_size_fn
        self._guard = guard
        #: The length of the device axis, in a run under `pmap`.
        self.devices = model.devices
        self._expected: int | None = None
        self._reader: BatchReader | None = None
        self._split_shape: tuple[int, ...] | None = None
        self._processes = 1
        #: How many processes see different data, once a batch has shown that.
        self.shares: int | None = None
        self._has_looked = jax.process_count() == 1
        self.is_settled = False  #: whether a call of the step has nothing more to show
        self._by_layout = ByLayout(read := partial(self._guarded, self._read))
        #: Gives the size of a loader's batch.
        self.of_batch: Callable[[Any], BatchSize] = read if batch_size_fn else self._by_layout.read

    def set_shares(self, shares: int) -> None:
        self.shares, self._has_looked = shares, True

    def expect(self, batch_size: int | None) -> None:
        """Get ready for another loader, whose full batches have this size."""
        self._expected, self.is_settled = batch_size, False
        self._use(None)

    def _use(self, reader: BatchReader | None) -> None:
        self._reader = reader
        self._by_layout.forget()

    def _guarded(self, read: Callable[..., BatchSize], *args: Any) -> BatchSize:
        return (self._guard.call(SIZES, read, *args) if self._wanted else None) or BatchSize()

    def _read(self, batch: Any) -> BatchSize:
        if self._batch_size_fn is not None:
            return size_from(self._batch_size_fn, batch)
        if self._reader is None:
            shapes = array_shapes(batch)
            split = bool(shapes) and all(len(s) > 1 and s[0] == self.devices for s in shapes)
            split = split and self._expected != self.devices
            self._split_shape = shapes[0] if split else None
            self._reader = BatchReader(self._expected, split)
            spanning = _spanning(batch)
            self._processes = max(map(_shares_of, spanning), default=1)
            if spanning:
                self.set_shares(self._processes)
        size = self._reader(batch)
        if self._processes == 1:
            return size
        return BatchSize(*(count and count // self._processes for count in size))

    def find_shares(
        self, info: StepFunctionInfo, args: tuple[Any, ...], kwargs: dict[str, Any], loaded: Any
    ) -> None:
        """Find how many processes see different data, from the arrays that the step is given."""
        self.is_settled = self._has_looked
        if self._has_looked or info.is_pmap or not info.is_one_program:
            return
        self._has_looked = True
        given = [x for x in (*args, *kwargs.values()) if self._may_be_batch(x)]
        if not (whole := _spanning(given)):
            if _spanning((args, kwargs)):  # beside a global state, JAX takes a host's array as one
                self.shares = 1
            return
        for local in array_shapes(loaded):
            for shape in (array.shape for array in whole if array.shape[1:] == local[1:]):
                shares, rest = divmod(shape[0], local[0] or 1)
                if shares and not rest and jax.process_count() % shares == 0:
                    self.shares = shares
                    return

    def was_mistaken(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A batch of one sample a device looks split, until the script is seen to split it."""
        shape, self._split_shape = self._split_shape, None
        if shape is None:
            return False
        given = trees.shapes_in((args, kwargs))
        if shape in given or (shape[0], 1, *shape[1:]) not in given:
            return False
        self._use(BatchReader(self._expected))
        return True

    def of_call(
        self, info: StepFunctionInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BatchSize:
        """Size the batch of a loop with no loader: the arguments that are not the model's."""
        return self._guarded(self._of_call, info, args, kwargs)

    def _of_call(
        self, info: StepFunctionInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BatchSize:
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        if info.batch_arguments is None:
            info.batch_arguments = [key for key, x in given.items() if self._may_be_batch(x)]
        parts = tuple(given[key] for key in info.batch_arguments)
        return self._read(parts[0] if len(parts) == 1 else parts)

    def _may_be_batch(self, value: Any) -> bool:
        if any(trees.search(value, self._model.owns, 1)):
            return False
        least = 1 if self.devices is None else 2
        leaves = jax.tree.leaves(value)
        return any(len(trees.shape_of(x)) >= least and not trees.is_random_key(x) for x in leaves)


def _spanning(tree: Any) -> list[jax.Array]:
    """The arrays that lie on several processes."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and x.ndim]
    return [array for array in arrays if not array.is_fully_addressable]


def _shares_of(array: jax.Array) -> int:
    """Return the number of different parts into which the processes divide the first axis."""
    rows = array.shape[0]
    held = {shard.index[0].indices(rows) for shard in array.addressable_shards}
    return rows // sum(len(range(*part)) for part in held) if rows else 1
