"""The VAE's work, in each step or once ahead of them all."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from finetuning.pictures import Pictures


def encode(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    """The mean and the standard deviation of each image's latents, along the second axis."""
    with torch.no_grad():
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
    return torch.stack([posterior.mean, posterior.std], 1).float()


def standardize(latents: torch.Tensor, config: Any) -> torch.Tensor:
    """By the mean and the deviation that a VAE's config gives for each channel."""
    mean, deviation = (
        latents.new_tensor(values).view(-1, *[1] * (latents.dim() - 2))
        for values in (config.latents_mean, config.latents_std)
    )
    return (latents - mean) / deviation


class CachedLatents(Dataset[dict[str, Any]]):
    """Stands in for `Pictures`. It keeps distributions, so that each epoch still draws anew."""

    def __init__(self, pictures: Pictures, folder: Path) -> None:
        self.pictures = pictures
        self.folder = folder

    def __getitem__(self, index: int) -> dict[str, Any]:
        with np.load(self.folder / f"{index}.npz") as arrays:
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return {**tensors, "caption": self.pictures.examples[index].caption}

    def fill(self, vae: Any, device: torch.device, batch_size: int, workers: int) -> None:
        print(f"Caching the latents of {len(self.pictures):,} examples in {self.folder}.")
        self.folder.mkdir(parents=True, exist_ok=True)
        vae.to(device)
        loader = DataLoader(self.pictures, batch_size, num_workers=workers)
        for number, batch in enumerate(loader):
            posteriors = encode(vae, batch["pixel_values"].to(device)).cpu()
            for n, (posterior, sizes) in enumerate(zip(posteriors, batch["sizes"], strict=True)):
                path = self.folder / f"{number * batch_size + n}.npz"
                np.savez(path, posterior=posterior.numpy(), sizes=sizes.numpy())
        vae.cpu()
