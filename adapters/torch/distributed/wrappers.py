"""Names a model's modules as its author did, whatever has been wrapped around them since."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from steptally.adapters.torch.distributed import private

Path = tuple[str, ...]


def unwrapped_modules(model: torch.nn.Module) -> Iterator[tuple[Path, torch.nn.Module]]:
    """Like `named_modules`, but a wrapper and the module inside it have the same path."""
    seen: set[int] = set()

    def walk(path: Path, module: torch.nn.Module) -> Iterator[tuple[Path, torch.nn.Module]]:
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            for name, child in module.named_children():
                yield from walk(path if private.wraps(module, name) else (*path, name), child)

    return walk((), model)
