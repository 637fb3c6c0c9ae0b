"""The data that needs no download: the UCI handwritten digits, which ship with scikit-learn."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageChops, ImageOps
from sklearn.datasets import load_digits

from finetuning.pictures import Example


def digits() -> list[Example]:
    """1,797 images of 8 x 8 pixels, each with its value as the caption."""
    return [Example((image.convert("RGB"),), caption) for image, caption in _grey()]


def red_sevens(count: int, caption: str) -> list[Example]:
    """A subject for DreamBooth, which looks like nothing among the digits."""
    sevens = [image for image, label in _grey() if label == "7"][:count]
    return [Example((ImageOps.colorize(image, "black", "red"),), caption) for image in sevens]


def sliding_digits() -> list[Example]:
    """Clips of five 16 x 16 frames, in which a digit moves from left to right."""
    clips = []
    for image, caption in _grey():
        # Wan's VAE clamps what it decodes, and so learns slowly from pure black and white.
        middle = ImageOps.colorize(image.resize((16, 16)), "#404040", "#f0f0f0")
        frames = tuple(ImageChops.offset(middle, shift, 0) for shift in range(-2, 3))
        clips.append(Example(frames, caption, len(frames)))
    return clips


def _grey() -> list[tuple[Image.Image, str]]:
    images, labels = load_digits(return_X_y=True)
    pixels = (images.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    return [(Image.fromarray(p), str(label)) for p, label in zip(pixels, labels, strict=True)]
