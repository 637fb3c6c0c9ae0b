"""The dtype in which each part of a pipeline is kept."""

from __future__ import annotations

from collections.abc import Collection

import torch

_COMPUTE = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


class Precision:
    """Under mixed precision, frozen parts take 16 bits. What is trained, and the VAE, take 32."""

    def __init__(self, name: str, trained_whole: Collection[str] = ()) -> None:
        bits, _, kind = name.partition("-")
        self.compute = _COMPUTE[bits]
        self.autocast = self.compute if kind == "mixed" else None
        self.trained = torch.float32 if self.autocast else self.compute
        #: By part, as diffusers' `from_pretrained` takes them.
        self.dtypes = {"default": self.compute} | dict.fromkeys(
            ["vae", *trained_whole], self.trained
        )

    def apply(self, name: str, part: torch.nn.Module) -> None:
        if self.autocast is None:
            torch.nn.Module.to(part, self.compute)  # buffers too, as Lightning will
        frozen = self.dtypes.get(name, self.compute)
        for weight in part.parameters():
            weight.data = weight.data.to(self.trained if weight.requires_grad else frozen)
