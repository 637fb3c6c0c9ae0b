"""Every use of the internals of torch.distributed, and of the engines built on it.

tests/adapters/torch/distributed/ runs each on real processes, and fails when one moves.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

#: Each class by its module and name. One that was never imported has no instances, and importing
#: it to find that out would take seconds.
CLASSES = {
    "dtensor": ("torch.distributed.tensor", "DTensor"),
    "fsdp1": ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    "fsdp2": ("torch.distributed.fsdp", "FSDPModule"),
    "replicate": ("torch.distributed._composable.replicate", "DDP"),
    "deepspeed": ("deepspeed.runtime.engine", "DeepSpeedEngine"),
}


def _is(thing: object, kind: str) -> bool:
    module, name = CLASSES[kind]
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def default_store() -> Any:
    # No public function returns the store that `init_process_group` made.
    return dist.distributed_c10d._get_default_store()


def is_dtensor(tensor: torch.Tensor) -> bool:
    return _is(tensor, "dtensor")


def mesh_size(dtensor: Any) -> int:
    return int(dtensor.device_mesh.size())


def is_flat(param: torch.Tensor) -> bool:
    # FSDP1 marks its flat parameters, and the views into them, whose numel is one rank's share.
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def is_partitioned(param: torch.Tensor) -> bool:
    # ZeRO-3 empties a parameter, and keeps its true size beside it.
    return hasattr(param, "ds_numel")


def shards_gradients(module: torch.nn.Module) -> bool:
    # At every ZeRO stage the engine takes the gradients into buffers of its own.
    return any(_is(module, kind) for kind in ("fsdp1", "fsdp2", "deepspeed"))


def data_parallel_sizes(module: Any) -> list[int]:
    """Of the groups over which this one module averages gradients; none for a plain module."""
    if _is(module, "fsdp1"):
        # Hybrid sharding has a second group, across the replicas.
        replicas = vars(module).get("_inter_node_pg")
        return [module.process_group.size() * (1 if replicas is None else replicas.size())]
    if _is(module, "fsdp2"):
        # A parameter's own mesh has the tensor-parallel ranks too, and is gone while unsharded.
        return [group.mesh_info.mesh.size() for group in _fsdp2_groups(module)]
    if _is(module, "replicate"):
        # It builds its DDP at the first forward, and until then holds only the arguments.
        state = sys.modules[CLASSES["replicate"][0]].replicate.state(module)
        options = state._ddp.__dict__ if state.has_initialized else state._init_kwargs
        group = options.get("process_group") or options.get("device_mesh")
        return [dist.get_world_size() if group is None else group.size()]
    return [module.dp_world_size] if _is(module, "deepspeed") else []


def _fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # an older torch has one
