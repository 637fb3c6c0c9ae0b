"""Shuffled indices for whole and fractional epochs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from steptally.budget import ceil_div
from steptally.checks import whole_number
from steptally.errors import ConfigError
from steptally.permutation import Permutation


class EpochSampler:
    """The indices 0 to n - 1, in a fresh order each epoch, in constant memory.

    Pass it as a DataLoader's `sampler=`. All ranks share one order and take turns through it, so
    a part of an epoch is the start of a shuffle of the whole data. Where `n` does not divide
    evenly, the order wraps around to give each rank the same length.

    The order depends only on `n`, `seed` and the epoch; no global random state is read or
    changed. Lightning calls `set_epoch` for you. In your own loop, call it before each epoch.
    """

    def __init__(self, n: int, seed: int = 0, rank: int = 0, world_size: int = 1) -> None:
        self.n = whole_number("n", n)
        self.seed = whole_number("seed", seed, least=0)
        self.epoch = 0
        self._start = 0
        self.shard(rank, world_size)

    def shard(self, rank: int, world_size: int) -> None:
        """Yield the share of `rank` from now on."""
        rank = whole_number("rank", rank, least=0)
        world_size = whole_number("world_size", world_size)
        if rank >= world_size:
            raise ConfigError(
                f"rank={rank} does not exist with world_size={world_size}. "
                f"Pass a rank from 0 to {world_size - 1}."
            )
        self.rank, self.world_size = rank, world_size
        # Lightning shards any other sampler a second time, and turns it into a list. torch is
        # looked up and not imported: a program that has not loaded it has no use for this.
        module = sys.modules.get("torch.utils.data.distributed")
        if world_size > 1 and module and not isinstance(self, module.DistributedSampler):
            plain: type = type(self)
            self.__class__ = _marked_as_sharded(plain, module.DistributedSampler)

    @property
    def num_replicas(self) -> int:
        """`world_size`, under the name that readers of a DistributedSampler expect."""
        return self.world_size

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        """Choose the epoch. To resume, `start` says how many indices this rank has already used.

        Only the next pass skips them, and `len()` stays that of a whole epoch. Naming the same
        epoch again without `start` leaves the skip in place.
        """
        epoch = whole_number("epoch", epoch, least=0)
        if start is not None:
            self._start = whole_number("start", start, least=0)
        elif epoch != self.epoch:
            self._start = 0
        self.epoch = epoch

    def __len__(self) -> int:
        return ceil_div(self.n, self.world_size)

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator which a DataLoader makes and drops keeps the skip.
        order = Permutation(self.n, f"{self.seed}/{self.epoch}")
        start, self._start = self._start, 0
        for turn in range(start, len(self)):
            yield order((turn * self.world_size + self.rank) % self.n)


@functools.cache
def _marked_as_sharded(plain: type, distributed_sampler: type) -> type[EpochSampler]:
    def reduce(self: EpochSampler) -> tuple[Any, ...]:
        return _unpickle, (plain, vars(self))  # pickle cannot find this class by its name

    return type(plain.__name__, (plain, distributed_sampler), {"__reduce__": reduce})


def _unpickle(plain: type[EpochSampler], state: dict[str, Any]) -> EpochSampler:
    sampler = object.__new__(plain)
    vars(sampler).update(state)
    sampler.shard(sampler.rank, sampler.world_size)
    return sampler
