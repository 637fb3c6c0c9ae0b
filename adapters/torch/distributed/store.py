"""The other ranks, by way of the store through which the default process group was set up."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from steptally.adapters.torch.distributed import private
from steptally.callbacks.guard import Guard
from steptally.callbacks.rank_store import REACHING, RankStore


class TorchStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def claim(self, key: str, value: str) -> str:
        return str(self._store.compare_set(key, "", value), "utf-8")

    def read(self, key: str) -> str | None:
        # `get` alone would wait for the key.
        return str(self._store.get(key), "utf-8") if self._store.check([key]) else None


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank_store(guard: Guard) -> RankStore:
    """A single process, unless torch.distributed is initialized."""
    if world_size() == 1:
        return RankStore(None, 0, 1, guard)
    store = guard.call(REACHING, private.default_store)
    return RankStore(
        None if store is None else TorchStore(store), dist.get_rank(), world_size(), guard
    )
