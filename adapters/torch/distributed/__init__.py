"""A torch job of many processes: its other ranks, and how a model is spread over them.

Nothing here makes a collective, so any one rank may ask alone.
"""

from steptally.adapters.torch.distributed.layout import (
    data_parallel_size,
    is_sharded,
    steps_together,
    strategy_of,
    team_of,
)
from steptally.adapters.torch.distributed.store import rank_store, world_size

LAYOUT = "reading how the model is spread over the ranks"

__all__ = [
    "LAYOUT",
    "data_parallel_size",
    "is_sharded",
    "rank_store",
    "steps_together",
    "strategy_of",
    "team_of",
    "world_size",
]
