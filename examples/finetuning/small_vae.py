"""Small VAEs, fitted to the data. Behind a random one, the loss falls and samples stay noise."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from torch.utils.data import DataLoader, RandomSampler

from finetuning.batches import Rows

IMAGE_SIZE = 8
CHANNELS = 2
STEPS = 160


def image_vae(channels: int = CHANNELS, **config: Any) -> Any:
    return AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        mid_block_add_attention=False,
        latent_channels=channels,
        sample_size=IMAGE_SIZE,
        **config,
    )


def video_vae() -> Any:
    """It halves time once, where Wan's does so twice: a deeper one learns too slowly."""
    return AutoencoderKLWan(
        patch_size=2,
        in_channels=12,
        out_channels=12,
        base_dim=8,
        z_dim=CHANNELS,
        dim_mult=[1, 1],
        num_res_blocks=0,
        temperal_downsample=[True],
        scale_factor_temporal=2,
        scale_factor_spatial=4,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )


def fit_vae(vae: Any, rows: Rows) -> None:
    """Then its config scales the latents to unit variance."""
    print(f"Fitting a small VAE to the data, in {STEPS} steps.")
    video = isinstance(vae, AutoencoderKLWan)
    batch_size, rate = (4, 1e-2) if video else (16 // len(rows[0]), 5e-3)
    # The log variance starts low. Otherwise its noise drowns the latents for most of these steps.
    torch.nn.init.constant_(vae.quant_conv.bias.data.chunk(2)[1], -10)
    optimizer = torch.optim.Adam(vae.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, STEPS, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    draws, seen = RandomSampler(rows, num_samples=STEPS * batch_size), []
    for batch in DataLoader(rows, batch_size, sampler=draws):
        pixels = torch.cat([items["pixel_values"] for items in batch])
        latents = vae.encode(pixels).latent_dist.sample()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(vae.decode(latents).sample, pixels).backward()
        optimizer.step()
        schedule.step()
        seen.append(latents.detach())
    latents = torch.cat(seen[-8:])
    if video:
        deviation, mean = torch.std_mean(latents, (0, 2, 3, 4))
        vae.register_to_config(latents_mean=mean.tolist(), latents_std=deviation.tolist())
    else:
        vae.register_to_config(scaling_factor=1 / latents.std().item())
