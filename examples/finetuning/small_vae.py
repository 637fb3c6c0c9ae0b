"""Small VAEs, and their fit to the data. Behind a random one, the loss falls and samples stay noise."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from torch.utils.data import DataLoader, RandomSampler

from finetuning.batches import Rows

IMAGE_SIZE = 8
CHANNELS, CLIP_CHANNELS = 2, 4
STEPS, BATCH_SIZE = 200, 16


def image_vae(**config: Any) -> Any:
    return AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        mid_block_add_attention=False,
        latent_channels=CHANNELS,
        sample_size=IMAGE_SIZE,
        **config,
    )


def video_vae() -> Any:
    return AutoencoderKLWan(
        base_dim=8,
        z_dim=CLIP_CHANNELS,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        scale_factor_spatial=4,
        latents_mean=[0.0] * CLIP_CHANNELS,
        latents_std=[1.0] * CLIP_CHANNELS,
    )


def fit_vae(vae: Any, rows: Rows) -> None:
    """Then its config scales the latents to unit variance."""
    print(f"Fitting a small VAE to the data, in {STEPS} steps.")
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, STEPS, pct_start=0.1)
    batch_size = BATCH_SIZE // len(rows[0])
    draws = RandomSampler(rows, num_samples=STEPS * batch_size)
    for batch in DataLoader(rows, batch_size, sampler=draws):
        pixels = torch.cat([items["pixel_values"] for items in batch])
        posterior = vae.encode(pixels).latent_dist
        latents = posterior.sample()
        error = torch.nn.functional.mse_loss(vae.decode(latents).sample, pixels)
        optimizer.zero_grad()
        (error + 1e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    if isinstance(vae, AutoencoderKLWan):
        deviation, mean = torch.std_mean(latents, (0, 2, 3, 4))
        vae.register_to_config(latents_mean=mean.tolist(), latents_std=deviation.tolist())
    else:
        vae.register_to_config(scaling_factor=1 / latents.std().item())
