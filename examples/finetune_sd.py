"""Fine-tune Stable Diffusion with Lightning, and let steptally keep the numbers.

With no flags, it trains small models of the real classes on handwritten digits, with no
download. docs/example.md has the details.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from captioned_images import CaptionedImages, DataError, digits, read_folder
from diffusers import DDPMScheduler, StableDiffusionPipeline
from diffusers.utils import make_image_grid
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from peft import LoraConfig, get_peft_model
from PIL import ImageOps
from small_sd import small_pipeline
from torch.utils.data import DataLoader, default_collate

from steptally import ConfigError, EpochSampler
from steptally.adapters.lightning import Tally


class FineTune(lightning.LightningModule):
    def __init__(
        self, pipeline: StableDiffusionPipeline, train_text_encoder: bool, lora: bool, lr: float
    ) -> None:
        super().__init__()
        self.lr = lr
        self.noise_scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
        self.vae = pipeline.vae.requires_grad_(False)
        self.unet = pipeline.unet.requires_grad_(True).train()
        self.text_encoder = pipeline.text_encoder.requires_grad_(train_text_encoder)
        self.text_encoder.train(train_text_encoder)
        if lora:
            self.unet = with_lora(self.unet, ["to_q", "to_k", "to_v", "to_out.0"])
        if lora and train_text_encoder:
            targets = ["q_proj", "k_proj", "v_proj", "out_proj"]
            self.text_encoder = with_lora(self.text_encoder, targets)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        latents = self.vae.encode(batch["pixel_values"]).latent_dist.sample()
        latents = latents * self.vae.config.scaling_factor
        text = self.text_encoder(batch["input_ids"]).last_hidden_state

        scheduler = self.noise_scheduler
        noise = torch.randn_like(latents)
        times = torch.randint(len(scheduler), (len(latents),), device=self.device)
        prediction = self.unet(scheduler.add_noise(latents, noise, times), times, text).sample
        target = noise
        if scheduler.config.prediction_type == "v_prediction":
            target = scheduler.get_velocity(latents, noise, times)
        return torch.nn.functional.mse_loss(prediction, target)

    def configure_optimizers(self) -> Any:
        trained = [
            [p for p in m.parameters() if p.requires_grad] for m in (self.unet, self.text_encoder)
        ]
        optimizer = torch.optim.AdamW([{"params": p} for p in trained if p], self.lr, fused=True)
        # The Trainer's estimate is already the budget, so the schedule ends with the run.
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lora(model: Any, targets: list[str]) -> torch.nn.Module:
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=4, target_modules=targets))


def collate(tokenizer: Any, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = default_collate(examples)
    text = tokenizer(batch["caption"], padding="max_length", truncation=True, return_tensors="pt")
    return {"pixel_values": batch["pixel_values"], "input_ids": text.input_ids}


def save_samples(pipeline: StableDiffusionPipeline, captions: list[str], path: Path) -> None:
    """A grid of samples, which goes through the captions in sorted order."""
    small = pipeline.unet.config.sample_size < 32
    prompts = sorted(set(captions))
    columns = 10 if small else 4
    rows = 3 if small else 1
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(
        (prompts * rows * columns)[: rows * columns],
        num_inference_steps=25,
        guidance_scale=1.0 if small else 7.5,  # the small UNet never saw an empty caption
        generator=torch.Generator().manual_seed(0),
    ).images
    tiles = [ImageOps.expand(image.resize((64, 64)) if small else image, 8) for image in images]
    make_image_grid(tiles, rows, columns).save(path)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--epochs", type=float, help="passes over the data (default: 7.5, or 1.2 with --model)")
    add("--train-text-encoder", action="store_true", help="train it along with the UNet")
    add("--lora", action="store_true", help="train rank-4 adapters, and merge them when saving")
    add("--model", help="a hub name or a diffusers folder (default: small new models)")
    add("--data", type=Path, help="a folder of images with captions (default: digits)")
    add("--out", type=Path, default=Path("runs/sd"), help="for all output (default: runs/sd)")
    add("--batch-size", type=int, help="default: 32, or 1 with --model")
    add("--lr", type=float, help="default: 3e-3; with --model 1e-5, or 1e-4 with --lora too")
    # New models start from nothing, so they need more passes and larger steps than trained ones.
    parser.set_defaults(epochs=7.5, batch_size=32, lr=3e-3)
    if (args := parser.parse_args(argv)).model:
        parser.set_defaults(epochs=1.2, batch_size=1, lr=1e-4 if args.lora else 1e-5)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> Tally:
    args = parse_arguments(argv)
    tally = Tally(epochs=args.epochs)
    lightning.seed_everything(0, verbose=False)

    examples = read_folder(args.data) if args.data else digits()
    if args.model:
        pipeline = StableDiffusionPipeline.from_pretrained(args.model, dtype=torch.float32)
    else:
        pipeline = small_pipeline(examples)
    images = CaptionedImages(examples, pipeline.unet.config.sample_size * pipeline.vae_scale_factor)
    loader = DataLoader(
        images,
        args.batch_size,
        sampler=EpochSampler(len(images)),
        collate_fn=partial(collate, pipeline.tokenizer),
    )
    model = FineTune(pipeline, args.train_text_encoder, args.lora, args.lr)

    trainer = lightning.Trainer(
        callbacks=[tally],
        logger=[TensorBoardLogger(args.out, "tensorboard"), CSVLogger(args.out, "csv")],
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)

    for part in (model.unet, model.text_encoder):
        if hasattr(part, "merge_and_unload"):
            part.merge_and_unload()
    model.eval()
    pipeline.save_pretrained(args.out / "pipeline")
    pipeline.to(trainer.strategy.root_device)
    save_samples(pipeline, [caption for _, caption in examples], args.out / "samples.png")
    print(f"Saved {args.out / 'pipeline'} and {args.out / 'samples.png'}.")
    return tally


if __name__ == "__main__":
    try:
        main()
    except (ConfigError, DataError) as error:
        raise SystemExit(f"error: {error}") from None
