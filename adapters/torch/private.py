"""Every private attribute of torch that we read. tests/adapters/test_private.py watches them."""

from __future__ import annotations

import torch


def is_flat_shard(param: torch.Tensor) -> bool:
    # FSDP1 marks its flat parameters, and the views into them, whose numel is one rank's share.
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def unscales_by_itself(optimizer: torch.optim.Optimizer) -> bool:
    # A fused optimizer gets its gradients with GradScaler's factor still in them.
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def without_compile_wrappers(path: str) -> str:
    # torch.compile holds the user's module under this attribute.
    return path.replace("_orig_mod.", "")
