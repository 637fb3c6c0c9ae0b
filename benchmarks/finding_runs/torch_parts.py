"""The model, optimizer and loaders that the three torch frameworks share."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from finding_runs.data import Batches, Burden
from finding_runs.plan import FEATURES, Plan

_ROWS, _EXPERTS = 20_000, 8


class Net(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        torch.manual_seed(plan.seed)
        self._plan, self._burden, self._draw = plan, Burden(plan), random.Random(plan.seed)
        width = plan.width
        self.body = nn.Sequential(
            nn.Linear(FEATURES, width),
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )
        self.extra: Any = _extra_layer(plan)
        self.head = nn.Linear(width, FEATURES)
        if plan.extra == "zero":
            nn.init.zeros_(self.head.weight)
        if plan.extra == "lora":
            self.body.requires_grad_(False)
        if plan.precision == "bf16":
            self.bfloat16()
        self._encode: Callable[..., torch.Tensor] = lambda x: self.body(x)
        if plan.compiled != "no":
            dynamic = False if plan.compiled == "static" else None
            self._encode = torch.compile(self._encode, backend="aot_eager", dynamic=dynamic)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        time.sleep(self._plan.save_delay)  # each framework's checkpoint asks for it once
        return super().state_dict(*args, **kwargs)

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.training:
            self._burden()
        hidden = self._encode(x.to(self.head.weight.dtype))
        hidden = hidden + self._branch(hidden, ids)
        return {"loss": (self.head(hidden).float() - x.sin()).square().mean()}

    def _branch(self, hidden: torch.Tensor, ids: torch.Tensor) -> Any:
        extra = self._plan.extra
        if extra == "unused" or (extra == "dropped" and self._draw.random() < 0.7):
            return 0
        if extra == "embedding":
            return self.extra(ids % _ROWS)[:, None]
        layer = self._draw.choice(self.extra) if extra == "experts" else self.extra
        return layer(hidden).detach() if extra == "detached" else layer(hidden)


def _extra_layer(plan: Plan) -> nn.Module:
    width = plan.width
    if plan.extra == "lora":
        down, up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)
        nn.init.zeros_(up.weight)
        return nn.Sequential(down, up)
    if plan.extra == "embedding":
        table = nn.Embedding(_ROWS, width, sparse=plan.optimizer == "sgd")
        nn.init.normal_(table.weight, std=0.02)
        return table
    if plan.extra == "experts":
        return nn.ModuleList(nn.Linear(width, width) for _ in range(_EXPERTS))
    return nn.Linear(width, width)


class MasterWeights(torch.optim.Optimizer):
    """Sign descent on a copy in fp32."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in group["params"]:
                master = self.state[param].setdefault("master", param.float())
                param.copy_(master.sub_(group["lr"] * param.grad.sign()))


def optimizer_for(plan: Plan, net: nn.Module) -> torch.optim.Optimizer:
    params = [
        param
        for name, param in net.named_parameters()
        if param.requires_grad and not (plan.extra == "forgotten" and name.startswith("extra"))
    ]
    if plan.optimizer == "master":
        return MasterWeights(params, {"lr": plan.rate})
    return (torch.optim.SGD if plan.optimizer == "sgd" else torch.optim.AdamW)(params, plan.rate)


def schedule_for(plan: Plan, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, plan.rate_factor)


class TensorBatches(Batches):
    def __call__(self, samples: Sequence[int]) -> dict[str, Any]:
        return {name: torch.from_numpy(x) for name, x in super().__call__(samples).items()}


def loader_for(plan: Plan, rank: int, batches: list[list[int]]) -> DataLoader[Any]:
    samples: Any = range(batches[-1][-1] + 1)
    return DataLoader(
        samples,
        batch_sampler=batches[rank :: plan.ranks],
        collate_fn=TensorBatches(plan, rank),
        num_workers=plan.workers,
        multiprocessing_context="fork" if plan.workers else None,
    )
