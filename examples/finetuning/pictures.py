"""From an image or a video to the pixels that a model trains on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence
from torch.utils.data import Dataset

import steptally

VIDEO_SUFFIXES = {".mp4", ".mov", ".webm", ".mkv", ".avi"}
# The further frames of a JPEG or a TIFF are previews, depth maps or pages.
ANIMATED_FORMATS = {"GIF", "WEBP", "PNG"}


class DataError(steptally.ConfigError):
    """The data cannot be trained on. The message names the file and the fix."""

    @classmethod
    def listing(cls, title: str, problems: Sequence[str]) -> DataError:
        """One error for all the problems, so that they can be fixed in one go."""
        more = [f"... and {len(problems) - 10} more."] if len(problems) > 10 else []
        return cls("\n  ".join([f"{title}:", *problems[:10], *more]))


class Example(NamedTuple):
    """A file, or RGB frames in memory (one for a still), and how many frames it has."""

    source: Path | tuple[Image.Image, ...]
    caption: str
    frames: int = 1


class Pictures(Dataset[dict[str, torch.Tensor | str]]):
    """Examples scaled to cover `size`, which is (width, height), and cropped at the centre.

    An item holds:
        pixel_values: from -1 to 1, (3, H, W), or with `frames` a clip's start, (3, frames, H, W).
        caption: the text.
        sizes: SDXL's conditioning, (original height, original width, crop top, crop left, H, W).
    """

    def __init__(
        self, examples: Sequence[Example], size: tuple[int, int], frames: int | None = None
    ) -> None:
        short = []
        for source, caption, count in examples:
            name, count = (source, count) if isinstance(source, Path) else (caption, len(source))
            if count < (frames or 1):
                short.append(f"{name} has {count}.")
        if short:
            title = f"Each clip needs {frames} frames. Ask for fewer, or remove these"
            raise DataError.listing(title, short)
        self.examples = examples
        self.size = size
        self.frames = frames

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor | str]:
        source, caption, _ = self.examples[index]
        frames = decode(source) if isinstance(source, Path) else source
        crops = [_crop(frame, self.size) for frame in islice(frames, self.frames or 1)]
        clip = np.stack([pixels for pixels, _ in crops]).transpose(3, 0, 1, 2)
        values = clip.astype(np.float32, order="C") / 127.5 - 1
        return {
            "pixel_values": torch.from_numpy(values if self.frames else values[:, 0]),
            "caption": caption,
            "sizes": torch.tensor(crops[0][1]),
        }


def decode(path: Path) -> Iterator[Image.Image]:
    """Each frame as a viewer shows it: upright, RGB, and on white where it is transparent."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        yield from _video_frames(path)
        return
    with Image.open(path) as file:
        for frame in ImageSequence.Iterator(file) if file.format in ANIMATED_FORMATS else [file]:
            yield _rgb(ImageOps.exif_transpose(frame))


def _video_frames(path: Path) -> Iterator[Image.Image]:
    import av  # Only videos need it.

    with av.open(path, metadata_errors="ignore") as container:
        if not container.streams.video:
            return
        video = container.streams.video[0]
        reached = 0.0
        for packet in container.demux():
            if packet.is_corrupt:
                raise DataError("it is cut short or damaged")
            if packet.pts is not None and packet.time_base:
                ticks = packet.pts + (packet.duration or 0)
                reached = max(reached, float(ticks * packet.time_base))
            for frame in video.decode(packet) if packet.stream is video else []:
                # Camcorders and DVDs store pixels that are not square.
                width = round(frame.width * (video.sample_aspect_ratio or 1))
                pixels = frame.reformat(width=width, format="rgb24").to_ndarray()
                yield Image.fromarray(pixels).rotate(frame.rotation, expand=True)
        # A truncated WebM or MKV ends without an error. The sound may outlast the picture.
        seconds = (container.duration or 0) / av.time_base
        if reached < seconds - 0.25:
            raise DataError(f"it is cut short at {reached:.1f} of {seconds:.1f} seconds")


def _rgb(image: Image.Image) -> Image.Image:
    # convert() would clip deeper greys at 255 and leave nearly everything white.
    if image.mode in ("I", "F"):
        raise DataError("it opens as 32-bit values of no fixed range; a 16-bit PNG would do")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _crop(image: Image.Image, size: tuple[int, int]) -> tuple[np.ndarray, tuple[int, ...]]:
    width, height = size
    scaled = ImageOps.cover(image, size)
    top, left = round((scaled.height - height) / 2), round((scaled.width - width) / 2)
    pixels = np.asarray(scaled)[top : top + height, left : left + width]
    return pixels, (image.height, image.width, top, left, height, width)
