"""A Stable Diffusion pipeline of the real classes, small enough for a CPU, with no download."""

from __future__ import annotations

import torch
from captioned_images import CaptionedImages, Example
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from torch.utils.data import DataLoader, RandomSampler
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

IMAGE_SIZE = 8
LATENT_CHANNELS = 2
WIDTH = 32
VAE_BATCH = 16


def small_pipeline(examples: list[Example], vae_steps: int = 200) -> StableDiffusionPipeline:
    """The UNet and the text encoder start at random. The VAE is first fitted to the images."""
    tokenizer = letter_tokenizer(max(len(caption.encode()) for _, caption in examples))
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    unet = UNet2DConditionModel(
        sample_size=IMAGE_SIZE // 2,
        block_out_channels=(WIDTH, WIDTH),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
        attention_head_dim=4,
        norm_num_groups=4,
        mid_block_type=None,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
    )
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae=fitted_vae(CaptionedImages(examples, IMAGE_SIZE), vae_steps),
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def letter_tokenizer(longest_caption: int) -> CLIPTokenizer:
    """One token for each byte. With no vocabulary, CLIPTokenizer maps all text to one id."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    return CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        model_max_length=min(longest_caption + 2, 77),
    )


def fitted_vae(images: CaptionedImages, steps: int) -> AutoencoderKL:
    """Behind a random VAE, the UNet's loss falls and its samples stay noise."""
    print(f"Fitting a small VAE to the images, in {steps} steps.")
    vae = AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        mid_block_add_attention=False,
        latent_channels=LATENT_CHANNELS,
        sample_size=IMAGE_SIZE,
    )
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, total_steps=steps, pct_start=0.1
    )
    draws = RandomSampler(images, num_samples=steps * VAE_BATCH)
    for batch in DataLoader(images, VAE_BATCH, sampler=draws):
        posterior = vae.encode(batch["pixel_values"]).latent_dist
        latents = posterior.sample()
        error = torch.nn.functional.mse_loss(vae.decode(latents).sample, batch["pixel_values"])
        optimizer.zero_grad()
        (error + 1e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    vae.register_to_config(scaling_factor=1 / latents.std().item())  # latents of unit variance
    return vae
