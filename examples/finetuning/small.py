"""Pipelines of the real classes with random weights, small enough for a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import diffusers
from transformers import (
    CLIPTextModel,
    CLIPTextModelWithProjection,
    T5EncoderModel,
    UMT5EncoderModel,
)

from finetuning.small_text import WIDTH, clip, t5
from finetuning.small_vae import CHANNELS, IMAGE_SIZE, image_vae, video_vae

HEADS, HEAD_WIDTH = 4, 16


def sd(captions: Sequence[str]) -> Any:
    return _sd(captions, CHANNELS)


def sd_in_colour(captions: Sequence[str]) -> Any:
    return _sd(captions, CHANNELS + 1)


def _sd(captions: Sequence[str], channels: int) -> Any:
    text_encoder, tokenizer = clip(CLIPTextModel, captions)
    return diffusers.StableDiffusionPipeline(
        vae=image_vae(channels),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=_unet(channels, cross_attention_dim=WIDTH),
        scheduler=_ddim(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl(captions: Sequence[str]) -> Any:
    # Two layers each, since SDXL reads the last but one.
    text_encoder, tokenizer = clip(CLIPTextModel, captions, layers=2)
    text_encoder_2, tokenizer_2 = clip(CLIPTextModelWithProjection, captions, layers=2)
    return diffusers.StableDiffusionXLPipeline(
        vae=image_vae(),
        text_encoder=text_encoder,
        text_encoder_2=text_encoder_2,
        tokenizer=tokenizer,
        tokenizer_2=tokenizer_2,
        unet=_unet(
            cross_attention_dim=2 * WIDTH,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=WIDTH + 6 * 4,
        ),
        scheduler=_ddim(),
    )


def flux(captions: Sequence[str]) -> Any:
    text_encoder, tokenizer = clip(CLIPTextModel, captions)
    text_encoder_2, tokenizer_2 = t5(T5EncoderModel, captions)
    return diffusers.FluxPipeline(
        vae=image_vae(shift_factor=0.0),
        text_encoder=text_encoder,
        text_encoder_2=text_encoder_2,
        tokenizer=tokenizer,
        tokenizer_2=tokenizer_2,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=4 * CHANNELS,
            num_layers=1,
            num_single_layers=2,
            num_attention_heads=HEADS,
            attention_head_dim=HEAD_WIDTH,
            axes_dims_rope=(4, 6, 6),
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            guidance_embeds=True,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def wan(captions: Sequence[str]) -> Any:
    text_encoder, tokenizer = t5(UMT5EncoderModel, captions)
    return diffusers.WanPipeline(
        vae=video_vae(),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        transformer=diffusers.WanTransformer3DModel(
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            num_layers=3,
            num_attention_heads=HEADS,
            attention_head_dim=HEAD_WIDTH,
            ffn_dim=128,
            text_dim=WIDTH,
            freq_dim=32,
            rope_max_seq_len=3,  # which reaches to five frames of 16 x 16
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def _unet(channels: int = CHANNELS, **conditioning: Any) -> Any:
    return diffusers.UNet2DConditionModel(
        sample_size=IMAGE_SIZE // 2,
        block_out_channels=(WIDTH, WIDTH),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        norm_num_groups=4,
        mid_block_type=None,
        in_channels=channels,
        out_channels=channels,
        **conditioning,
    )


def _ddim() -> Any:
    return diffusers.DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        steps_offset=1,
    )
