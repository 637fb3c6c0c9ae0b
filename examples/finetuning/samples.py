"""A picture of what a pipeline draws."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import make_image_grid
from PIL import Image, ImageOps

from finetuning.batches import Data, Shape

STEPS = 25
_TILE = 64
_FRAMES_SHOWN = 5


def draw(pipeline: Any, prompts: Sequence[str], shape: Shape, **options: Any) -> list[Any]:
    """An image, or a list of frames, for each prompt."""
    options |= {"width": shape.width, "height": shape.height, "output_type": "pil"}
    if shape.frames:
        options["num_frames"] = shape.frames
    if _is_small(shape):
        options["guidance_scale"] = 1.0  # the small models never saw an empty caption
    options |= {"num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(0)}
    pipeline.set_progress_bar_config(disable=_is_small(shape))
    batches = [list(prompts)] if _is_small(shape) else [[prompt] for prompt in prompts]
    return [drawn for batch in batches for drawn in pipeline(batch, **options)[0]]


def save_samples(pipeline: Any, data: Data, shape: Shape, path: Path, **options: Any) -> None:
    """Each row goes through a set's captions, in sorted order. A clip runs down its column."""
    columns = 10 if _is_small(shape) else 4
    captions = [sorted({example.caption for example in examples}) for examples in data.sets]
    if _is_small(shape) and not shape.frames:
        captions += captions[-1:] * (3 - len(captions))
    prompts = [prompt for row in captions for prompt in islice(cycle(row), columns)]
    images = draw(pipeline, prompts, shape, **options)
    if shape.frames:
        moments = [_grid(frames, columns) for frames in zip(*images, strict=True)]
        animation = path.with_suffix(".gif")
        moments[0].save(animation, save_all=True, append_images=moments[1:], duration=120, loop=0)
        gap = max((shape.frames - 1) // (_FRAMES_SHOWN - 1), 1)
        images = [clip[time] for time in range(0, shape.frames, gap) for clip in images]
    _grid(images, columns).save(path)


def _is_small(shape: Shape) -> bool:
    return max(shape.width, shape.height) < _TILE


def _grid(images: Sequence[Image.Image], columns: int) -> Any:
    scale = max(_TILE / max(images[0].size), 1)
    tiles = [ImageOps.expand(ImageOps.scale(image, scale), 8) for image in images]
    return make_image_grid(tiles, len(tiles) // columns, columns)
