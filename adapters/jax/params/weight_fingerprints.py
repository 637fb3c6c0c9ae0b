"""A few numbers for each weight, made on one device, that tell whether it has changed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steptally.adapters.jax import private, trees
from steptally.callbacks.params.stalled_weights import ELEMENTS, STRIDE

_MIXER = np.uint32(2654435761)
#: Elements count as large from this share of the largest.
_LARGE = 0.25
_MOST_CALLS = 12


class Fingerprint(NamedTuple):
    """A few numbers that sum up the part of one weight that the first device holds."""

    size: int  #: the fewest elements that it holds of the weight or of a slot
    digest: int  #: of all its elements; 0 if they are all zero
    fed: list[bool]  #: for each of its slots in the optimizer's state, whether any is not zero
    large_digest: int | None = None
    values: Any = None  #: the bits of its sampled elements
    driven: Any = None  #: for each of those, whether any slot is not zero there


def can_print(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


class _Form(NamedTuple):
    """All that the program for one weight depends on."""

    shapes: tuple[tuple[int, ...], ...]  #: of the weight, and then its slots
    dtypes: tuple[Any, ...]
    is_sampled: bool
    is_aligned: bool  #: the device holds the same part of each


def take(
    arrays: Sequence[Sequence[Any]], sampled: Sequence[bool], follow: Callable[[Any], None]
) -> Callable[[], list[Fingerprint | None]]:
    """Queue the fingerprints of rows of a weight and its slots. The result reads them.

    It runs on one device's shards, since a sum over several devices would be a collective.
    """
    rows, forms, count = {}, {}, len(arrays)
    device = arrays[0][0].addressable_shards[0].device
    for i, row in enumerate(arrays):
        shards = [array.addressable_shards[0] for array in row]
        if all(_is_on(device, shard) for shard in shards):
            rows[i] = [shard.data for shard in shards]
            shapes, dtypes = zip(*((part.shape, part.dtype) for part in rows[i]), strict=True)
            is_aligned = all(shard.index == shards[0].index for shard in shards)
            forms[i] = _Form(shapes, dtypes, sampled[i], is_aligned)
    results = []
    for call in _calls(forms):
        with jax.no_tracing(False), private.without_mesh():
            numbers = _numbers([rows[i] for i in call], tuple(forms[i] for i in call))
        with jax.transfer_guard_device_to_host("allow"):
            numbers.copy_to_host_async()
        follow(numbers)
        results.append((call, numbers))

    def read() -> list[Fingerprint | None]:
        found: list[Fingerprint | None] = [None] * count
        for call, numbers in results:
            rest = trees.local_values(numbers)
            for i in call:
                found[i], rest = _unpack(forms[i], rest)
        return found

    return read


def _calls(forms: Mapping[int, _Form]) -> list[list[int]]:
    """A few calls of one program for layers that are alike, and one call for the other weights.

    One program for all would take as long to compile as the step. A call for each weight would
    fill the device's queue, and make the host wait.
    """
    alike: dict[_Form, list[int]] = {}
    for i, form in forms.items():
        alike.setdefault(form, []).append(i)
    groups = list(alike.values())
    turns = min(
        range(1, _MOST_CALLS + 1), key=lambda n: n + sum(sum(divmod(len(g), n)) for g in groups)
    )
    calls = [[i for g in groups for i in g[len(g) % turns + n :: turns]] for n in range(turns)]
    calls.append([i for group in groups for i in group[: len(group) % turns]])
    return [call for call in calls if call]


def _unpack(form: _Form, numbers: Any) -> tuple[Fingerprint, Any]:
    (digest, *fed), rest = numbers[: len(form.shapes)].tolist(), numbers[len(form.shapes) :]
    made = Fingerprint(min(map(math.prod, form.shapes)), digest, list(map(bool, fed)))
    if not form.is_sampled:
        return made, rest
    large, values, driven, rest = np.split(rest, [1, 1 + ELEMENTS, 1 + 2 * ELEMENTS])
    mask = driven != 0 if form.is_aligned else None
    return made._replace(large_digest=int(large[0]), values=values, driven=mask), rest


def _is_on(device: Any, shard: Any) -> bool:
    """Say whether the array is on this device, and not offloaded from it."""
    kind = shard.data.sharding.memory_kind
    return shard.device == device and kind in (None, device.default_memory().kind)


@functools.partial(jax.jit, static_argnums=1)
def _numbers(rows: list[list[Any]], forms: tuple[_Form, ...]) -> Any:
    """Compute a fingerprint as integers, so that a NaN equals itself and trips no check."""
    parts = []
    for (weight, *slots), form in zip(rows, forms, strict=True):
        parts += [_digest(weight), *(jnp.any(slot != 0) for slot in slots)]
        if form.is_sampled:
            size = jnp.abs(weight)
            driven = jnp.zeros(ELEMENTS, bool)
            for slot in slots if form.is_aligned else ():
                driven |= _elements(slot) != 0
            large = jnp.where(size >= _LARGE * size.max(), weight, 0)
            parts += [_digest(large), _bits(_elements(weight)), driven]
    return jnp.concatenate([part.astype(jnp.uint32).reshape(-1) for part in parts])


def _bits(array: Any) -> Any:
    wide = array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)
    return jax.lax.bitcast_convert_type(wide, jnp.uint32)


def _digest(array: Any) -> Any:
    """Hash the elements. In a plain sum, one's step up would hide another's step down."""
    bits = _bits(array)
    mixed = (bits ^ (bits >> 16)) * _MIXER
    return jnp.sum(mixed ^ (mixed >> 15), dtype=jnp.uint32)


def _elements(array: Any) -> Any:
    return array[np.unravel_index(np.arange(ELEMENTS) * STRIDE % array.size, array.shape)]
