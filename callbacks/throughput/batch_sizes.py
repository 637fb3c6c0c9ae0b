"""Finds the samples and tokens in a batch from its shapes alone, without reading the device."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from steptally.callbacks.guard import Guard
from steptally.callbacks.options import BatchSizeFn
from steptally.position import BatchSize

_TOKEN_KEYS = ("input_ids", "token_ids", "tokens")
_SAMPLE_KEYS = ("input_ids", "labels", "pixel_values")
_DEEPEST = 6
SIZES = "counting samples and tokens"
UNKNOWN_SIZE = BatchSize()
_FIX = "Pass batch_size_fn=, a function from a batch to its samples or to (samples, tokens)."

Path = tuple[Any, ...]
T = TypeVar("T")

_form = operator.attrgetter("shape", "dtype", "__class__")


class _Array(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    value: Any


class ByLayout(Generic[T]):
    """Keeps what `read` found in a flat batch of arrays, while the batches keep their layout."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read
        self._layout: tuple[Any, ...] | None = None
        self._found: T

    def forget(self) -> None:
        self._layout = None

    def read(self, batch: Any) -> T:
        kind = type(batch)
        layout: tuple[Any, ...]
        try:
            if kind is list or kind is tuple:
                layout = (kind, *map(_form, batch))
            elif kind is dict or isinstance(batch, UserDict):
                layout = (tuple(batch), *map(_form, batch.values()))
            else:
                layout = (None, _form(batch))
            if layout == self._layout:
                return self._found
        except Exception:  # it holds more than arrays
            layout = ()
        self._layout = None
        self._found = self._read(batch)
        if layout and all(isinstance(shape, tuple) for shape, *_ in layout[1:]):
            self._layout = layout
        return self._found


class BatchReader:
    """Reads the batches of one loader. `expected` is the size of a full batch, if known.

    With `split`, each array has one more axis in front, for the devices of a `pmap`.
    """

    def __init__(self, expected: int | None = None, split: bool = False) -> None:
        self._expected = expected
        self._split = split
        self._has_been_full = False
        # A list of samples is recognised at full length; a short last batch has it in that place.
        self._list_path: Path | None = None

    def __call__(self, batch: Any) -> BatchSize:
        """Return a batch's size. Raises ValueError if it does not show that beyond doubt."""
        if batch is None:
            return BatchSize(0, 0)
        arrays: list[_Array] = []
        lists: dict[Path, int] = {}
        _walk(batch, (), arrays, lists)
        if self._split:
            arrays = [a._replace(shape=(math.prod(a.shape[:2]), *a.shape[2:])) for a in arrays]
        samples = self._samples(batch, arrays, lists)
        return BatchSize(samples, _tokens(arrays))

    def _samples(self, batch: Any, arrays: list[_Array], lists: dict[Path, int]) -> int:
        if self._list_path in lists:
            return lists[self._list_path]
        sizes = {array.shape[0] for array in arrays}
        expected = self._expected
        if expected is not None:
            if expected in sizes:
                self._has_been_full = True
                return expected
            if sizes == {1} and not self._has_been_full and _is_packed(arrays):
                raise ValueError(f"a batch of {expected} samples seems packed into one row. {_FIX}")
            if self._is_list_of_samples(sizes, lists, expected):
                return expected
            wide = [array.shape for array in arrays if len(array.shape) > 1]
            if wide and min(sizes) > expected and all(shape[1] == expected for shape in wide):
                raise ValueError(f"a batch of shape {wide[0]} may not be batch-first. {_FIX}")
        if len(sizes) == 1:
            return sizes.pop()
        for key in _SAMPLE_KEYS:
            if len(named := {array.shape[0] for array in arrays if array.key == key}) == 1:
                return named.pop()
        if expected is not None and len(short := {n for n in sizes if n < expected}) == 1:
            return short.pop()
        found = f"arrays of lengths {sorted(sizes)}" if sizes else "no array"
        raise ValueError(f"a batch of type {type(batch).__name__} holds {found}. {_FIX}")

    def _is_list_of_samples(self, sizes: set[int], lists: dict[Path, int], expected: int) -> bool:
        # `[x, y]` is as long as a batch of two. Arrays that agree on a length speak against a
        # list of samples there, so such a short list counts only if they disagree.
        if expected <= 3 and len(sizes) == 1:
            lists = {path: length for path, length in lists.items() if path}
        self._list_path = next((path for path, n in lists.items() if n == expected), None)
        return self._list_path is not None


def _is_packed(arrays: list[_Array]) -> bool:
    """Recognize sequences packed into one row, by the positions that they need spelled out."""
    return any(array.key == "position_ids" for array in arrays)


def array_shapes(batch: Any) -> list[tuple[int, ...]]:
    arrays: list[_Array] = []
    _walk(batch, (), arrays, {})
    return [array.shape for array in arrays if array.value is not None]


def outline(batch: Any) -> tuple[tuple[int, ...], ...]:
    """The shapes of its arrays, and the lengths of its lists of text or numbers."""
    arrays: list[_Array] = []
    _walk(batch, (), arrays, {})
    return tuple(array.shape for array in arrays)


def _walk(value: Any, path: Path, arrays: list[_Array], lists: dict[Path, int]) -> None:
    key = path[-1] if path else None
    shape = getattr(value, "shape", None)
    items: Any = ()
    if isinstance(shape, tuple):
        if shape:
            arrays.append(_Array(key, tuple(shape), value))
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = zip(value._fields, value, strict=True)
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, str | bytes | int | float) for item in value):
            arrays.append(_Array(key, (len(value),), None))
        else:
            if len({type(item) for item in value}) == 1:
                lists[path] = len(value)
            items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if len(path) < _DEEPEST:
        for name, item in items:
            _walk(item, (*path, name), arrays, lists)


def _holds_ids(array: _Array) -> bool:
    return str(getattr(array.value, "dtype", "")).endswith(("int64", "int32", "uint16"))


def _tokens(arrays: list[_Array]) -> int | None:
    """The token ids: the arrays named as such, or else a leading matrix of integers."""
    for key in _TOKEN_KEYS:
        if named := [array for array in arrays if array.key == key and _holds_ids(array)]:
            return sum(math.prod(array.shape) for array in named)
    if arrays and len(arrays[0].shape) == 2 and _holds_ids(arrays[0]):
        return math.prod(arrays[0].shape)
    return None


def size_reader(
    guard: Guard, batch_size_fn: BatchSizeFn | None, read: Callable[[Any], BatchSize]
) -> Callable[[Any], BatchSize]:
    """Return a function from a batch to its size: the user's, or else `read`. It never raises."""

    def guarded(read: Callable[[Any], BatchSize], batch: Any) -> BatchSize:
        return guard.call(SIZES, read, batch) or UNKNOWN_SIZE

    if batch_size_fn is not None:
        return partial(guarded, partial(size_from, batch_size_fn))
    return ByLayout(partial(guarded, read)).read


def unknown_size(batch: Any) -> BatchSize:
    return UNKNOWN_SIZE


def size_from(batch_size_fn: BatchSizeFn, batch: Any) -> BatchSize:
    """The user's answer. If it has no tokens, they are looked for as usual."""
    answer = batch_size_fn(batch)
    if isinstance(answer, tuple):
        samples, tokens = answer
    else:
        arrays: list[_Array] = []
        _walk(batch, (), arrays, {})
        samples, tokens = answer, _tokens(arrays)
    size = BatchSize(operator.index(samples), None if tokens is None else operator.index(tokens))
    if any(count is not None and count < 0 for count in size):
        raise ValueError(f"batch_size_fn returned {answer!r}, and a size cannot be negative")
    return size
