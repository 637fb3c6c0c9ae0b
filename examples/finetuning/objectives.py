"""The two ways to noise latents, and what a model is to predict from the result."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Noised(NamedTuple):
    latents: torch.Tensor
    times: torch.Tensor
    target: torch.Tensor

    def error(self, prediction: torch.Tensor) -> torch.Tensor:
        """The mean squared error of each sample."""
        return (prediction.float() - self.target).square().flatten(1).mean(1)


def diffuse(latents: torch.Tensor, scheduler: Any, dtype: torch.dtype) -> Noised:
    """DDPM, at whole time steps. The target is what the scheduler's config says."""
    noise = torch.randn_like(latents)
    times = torch.randint(len(scheduler), (len(latents),), device=latents.device)
    if scheduler.config.prediction_type == "v_prediction":
        target = scheduler.get_velocity(latents, noise, times)
    else:
        target = {"epsilon": noise, "sample": latents}[scheduler.config.prediction_type]
    return Noised(scheduler.add_noise(latents, noise, times).to(dtype), times, target)


def flow(latents: torch.Tensor, shift: float, dtype: torch.dtype) -> Noised:
    """A straight path from the latents at time 0 to noise at time 1, and its velocity.

    Times are logit-normal, and moved towards the noise by the sampler's own `shift`.
    """
    noise = torch.randn_like(latents)
    times = torch.randn(len(latents), device=latents.device, dtype=latents.dtype).sigmoid()
    times = shift * times / (1 + (shift - 1) * times)
    noisy = latents.lerp(noise, times.view(-1, *[1] * (latents.dim() - 1)))
    return Noised(noisy.to(dtype), times, noise - latents)
