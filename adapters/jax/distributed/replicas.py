"""Tells a tree that is copied to each device of a `pmap` from one that is sharded, or stacked."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steptally.adapters.jax import private
from steptally.adapters.jax.trees import shape_of

_LEAVES_TO_COMPARE = 8
_VALUES_TO_COMPARE = 16


class LeadingAxis(NamedTuple):
    """An axis in front of each leaf, which the optimizer does not see."""

    length: int
    replicated: bool  #: False for an ensemble under `vmap`, whose members all count


def leading_axis(tree: Any, step: Any = None, devices: int | None = None) -> LeadingAxis | None:
    """Find whether a tree has a leading axis for the devices of a `pmap`.

    `step` is the tree's own counter, if any. `devices` is the axis of a state beside it.
    """
    leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]
    fronts = {shape_of(leaf)[:1] for leaf in leaves}
    if len(fronts) != 1 or not (front := fronts.pop()):
        return None
    (length,) = front
    if step is not None:
        stacked = shape_of(step) == front
        return LeadingAxis(length, _rows_equal(leaves) is not False) if stacked else None
    # A tree that is sharded along first axes of this very length has the same layout.
    if all(map(private.made_by_replicate, leaves)):
        return LeadingAxis(length, True)
    if length == devices:
        return LeadingAxis(length, True) if _rows_equal(leaves) is not False else None
    sharding = getattr(leaves[0], "sharding", None)
    if length in (jax.local_device_count(), len(getattr(sharding, "addressable_devices", ()))):
        return LeadingAxis(length, True) if _rows_equal(leaves) else None
    return None


def _rows_equal(leaves: list[Any]) -> bool | None:
    """Compare the rows of the largest leaves. Returns None if they are abstract or constant."""
    for leaf in sorted(leaves, key=lambda x: -math.prod(x.shape))[:_LEAVES_TO_COMPARE]:
        if (rows := _two_rows(leaf)) is not None:
            if not np.array_equal(rows[0], rows[1], equal_nan=True):
                return False
            if len(np.unique(rows[0])) > 1:
                return True
    return None


def _two_rows(leaf: Any) -> list[Any] | None:
    sources = [(leaf, 0), (leaf, 1)]
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return None
    if leaf.shape[0] < 2 or not jnp.issubdtype(leaf.dtype, np.number):
        return None
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            return None
        shards = [shard.data for shard in leaf.addressable_shards]
        if shards[0].shape[0] > 1:
            sources = [(shards[0], 0), (shards[0], 1)]
        elif len(shards) > 1:
            sources = [(shards[0], 0), (shards[-1], 0)]
        else:
            return None
    corner = (*[0] * (leaf.ndim - 2), slice(_VALUES_TO_COMPARE)) if leaf.ndim > 1 else ()
    with private.without_mesh():  # a shard lies on one device, whatever mesh the script has set
        return [np.asarray(array[(row, *corner)], np.float64) for array, row in sources]
