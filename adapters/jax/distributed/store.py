"""The other processes of a `jax.distributed` job, through its key-value store."""

from __future__ import annotations

from typing import Any

import jax

from steptally.adapters.jax import private
from steptally.callbacks.guard import Guard
from steptally.callbacks.rank_store import REACHING, RankStore


class _JaxStore:
    def __init__(self, client: Any) -> None:
        self._client = client

    def claim(self, key: str, value: str) -> str:
        try:
            self._client.key_value_set(key, value)
        except jax.errors.JaxRuntimeError:
            if (standing := self.read(key)) is None:
                raise
            return standing
        return value

    def read(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise


def rank_store(guard: Guard) -> RankStore:
    size = jax.process_count()
    client = guard.call(REACHING, private.store_client) if size > 1 else None
    return RankStore(
        None if client is None else _JaxStore(client), jax.process_index(), size, guard
    )
