"""The recorder's view of a torch model and its optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import torch
from torch.optim import Optimizer

from steptally.adapters.torch import private
from steptally.adapters.torch.distributed.private import is_dtensor
from steptally.adapters.torch.params.count import Inventory, lazy_parameters
from steptally.callbacks.backend import Memory, process_memory, process_peak_memory
from steptally.counts import ParamCount, module_name, name_groups

Key = tuple[int, int]


class TorchProbe:
    """`optimizers` is a function, because a callback may replace them in the middle of a run."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        device: torch.device,
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._device = device
        self._counted_groups: list[int] = []
        self._counted_tensors: list[tuple[int, bool]] = []
        self._thawed: dict[int, set[int]] = {}
        self._names: dict[Key, tuple[str, str]] = {}
        self._rates: dict[Key, SupportsFloat] = {}
        self._norms: dict[int, SupportsFloat] = {}

    def changed(self, thorough: bool) -> bool:
        if self._group_counts() != self._counted_groups:
            return True
        return thorough and self._tensor_flags() != self._counted_tensors

    def _group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._optimizers()]

    def _tensor_flags(self) -> list[tuple[int, bool]]:
        thawed = self._thawed_ids()
        return [
            (id(param), param.requires_grad or id(param) in thawed)
            for optimizer in self._optimizers()
            for param in params_of(optimizer)
        ]

    def _thawed_ids(self) -> set[int]:
        return set().union(*self._thawed.values())

    def count(self, started: bool) -> ParamCount | None:
        if not started and lazy_parameters(self._model):
            return None
        self._counted_groups, self._counted_tensors = self._group_counts(), self._tensor_flags()
        inventory = Inventory(self._model, self._optimizers(), self._thawed_ids())
        return inventory.count(self._name(inventory))

    def _name(self, inventory: Inventory) -> list[str]:
        """A group keeps its name, and so its curve in the loggers, while it covers the same."""
        covers = {g.key: g.name or module_name(g.paths) for g in inventory.groups}
        kept = {key: name for key, (was, name) in self._names.items() if covers.get(key) == was}
        names = name_groups([(kept.get(g.key, g.name), g.paths) for g in inventory.groups])
        self._names = {k: (covers[k], name) for k, name in zip(covers, names, strict=True)}
        return names

    def watch_flags(self, optimizer: Optimizer) -> None:
        """Call before an update. A GAN's halves take turns being frozen, and both are trained."""
        self._thawed[id(optimizer)] = {id(p) for p in params_of(optimizer) if p.requires_grad}

    def read_rates(self, only: Optimizer | None = None) -> None:
        """Call before an update, since a scheduler has moved on by the end of the step."""
        for i, optimizer in enumerate(self._optimizers()):
            if only is None or optimizer is only:
                for j, group in enumerate(optimizer.param_groups):
                    rate = group.get("lr")
                    if type(rate) is float or (rate := self.fetch(rate)) is not None:
                        self._rates[i, j] = rate

    def forget_rates(self) -> None:
        """An optimizer has been replaced, so the groups have moved."""
        self._rates = {}

    def learning_rates(self) -> dict[str, SupportsFloat]:
        if not self._rates.keys() <= self._names.keys():
            self._name(Inventory(self._model, self._optimizers(), self._thawed_ids()))
            self._rates = {key: rate for key, rate in self._rates.items() if key in self._names}
        return {self._names[key][1]: rate for key, rate in self._rates.items()}

    def read_gradients(self, optimizer: Optimizer, scaler: Any = None) -> None:
        """Call before an update, once a GradScaler has had its turn to unscale."""
        if (norm := gradient_norm(optimizer)) is not None:
            self.keep_norm(
                optimizer, norm, scaler if private.unscales_by_itself(optimizer) else None
            )

    def keep_norm(self, optimizer: Optimizer, norm: torch.Tensor, scaler: Any) -> None:
        """`scaler` is the GradScaler whose factor is still in the norm, if there is one."""
        if scaler is not None:
            norm = norm / scaler.scale(torch.ones_like(norm))
        if (fetched := self.fetch(norm)) is not None:
            self._norms[id(optimizer)] = fetched

    def gradient_norms(self) -> list[SupportsFloat]:
        if not self._norms:
            return []
        norms, self._norms = self._norms, {}
        return list(norms.values())

    def fetch(self, scalar: Any) -> SupportsFloat | None:
        if not isinstance(scalar, torch.Tensor):
            return float(scalar) if hasattr(scalar, "__float__") else None
        if scalar.numel() != 1 or (type(scalar) is not torch.Tensor and is_dtensor(scalar)):
            return None
        return float(scalar.item()) if scalar.is_cpu else self.to_host(scalar)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that can be read, with no wait, once the next mark has been reached."""
        if tensor.is_cuda and self._device.type == "cuda":
            # By way of the clock's device, whose next mark then lies behind the copy.
            on_device = tensor.detach().to(self._device, non_blocking=True)
            return on_device.to("cpu", non_blocking=True)
        return tensor.detach().clone()

    def peak_memory(self) -> int | None:
        if self._device.type == "cpu":
            return process_peak_memory()
        return self._ask_allocator("max_memory_allocated")

    def memory(self) -> Memory:
        if self._device.type == "cpu":
            return Memory(process_memory())
        if self._device.type == "mps":
            return Memory(torch.mps.current_allocated_memory(), process_memory())
        return Memory(self._ask_allocator("memory_allocated"), process_memory())

    def _ask_allocator(self, figure: str) -> int | None:
        read = getattr(getattr(torch, self._device.type, None), figure, None)
        return None if read is None else int(read(self._device))


def gradient_norm(optimizer: Optimizer) -> torch.Tensor | None:
    grads = [p.grad for p in params_of(optimizer) if p.requires_grad and p.grad is not None]
    if not grads:
        return None
    if any(is_dtensor(grad) for grad in grads):
        raise NotImplementedError("the norm of sharded gradients needs a collective")
    dense = [(g.coalesce().values() if g.is_sparse else g).detach() for g in grads]
    # In half precision a norm would keep three digits, or overflow.
    halves = [grad for grad in dense if grad.element_size() < 4]
    norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in halves]
    return torch.nn.utils.get_total_norm([g for g in dense if g.element_size() >= 4] + norms)


def params_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
