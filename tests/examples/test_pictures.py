import pickle
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from finetuning.folders import read_folder
from finetuning.pictures import DataError, Example, Pictures

pytestmark = pytest.mark.slow

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def stripes(*colours, side=16):
    """Squares from left to right."""
    row = np.array([colours], dtype=np.uint8)
    return Image.fromarray(row.repeat(side, axis=0).repeat(side, axis=1))


def noise(count):
    shape = (count, 48, 64, 3)
    return [Image.fromarray(a) for a in np.random.default_rng(0).integers(0, 256, shape, np.uint8)]


def item(name, size, frames=None):
    return Pictures([Example(Path(name), "", frames or 1)], size, frames)[0]


def colour(pixels):
    return pytest.approx(((pixels + 1) * 127.5).tolist(), abs=6)


def write_video(name, images, rotation=0, aspect=1, sound_seconds=0, **options):
    with av.open(name, "w", options=options) as container:
        codec = {".webm": "libvpx-vp9", ".avi": "mpeg4"}.get(Path(name).suffix, "libx264")
        video = container.add_stream(codec, rate=10)
        video.width, video.height = images[0].size
        video.codec_context.sample_aspect_ratio = Fraction(aspect)
        if rotation:
            video.set_display_rotation(rotation)
        if sound_seconds:
            sound = container.add_stream("aac", rate=8000, layout="mono")
            samples = np.zeros((1, 8000 * sound_seconds), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode())
        for image in images:
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        container.mux(video.encode())


def write_clip(name, images, **options):
    if Path(name).suffix in (".gif", ".webp", ".png"):
        images[0].save(name, save_all=True, append_images=images[1:], lossless=True)
    else:
        write_video(name, images, **options)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.png", Image.new("L", (5, 9), 64), {}, (64, 64, 64)),
        ("bilevel.png", Image.new("1", (5, 9), 1), {}, WHITE),
        ("deep.png", Image.new("I;16", (5, 9), 64 * 257), {}, (64, 64, 64)),
        ("deep.tif", Image.new("I;16B", (5, 9), 64 * 257), {}, (64, 64, 64)),
        ("palette.png", stripes(BLUE).quantize(), {}, BLUE),
        ("print.jpg", Image.new("CMYK", (5, 9), (0, 255, 255, 0)), {}, RED),
        ("clear.png", Image.new("RGBA", (5, 9), (0, 0, 0, 0)), {}, WHITE),
        ("half.png", Image.new("RGBA", (5, 9), (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("half_grey.png", Image.new("LA", (5, 9), (0, 128)), {}, (127, 127, 127)),
        ("clear.gif", stripes(BLUE).quantize(), {"transparency": 0}, WHITE),
        ("keyed.png", stripes(BLUE), {"transparency": BLUE}, WHITE),
    ],
)
def test_each_kind_of_image_gives_the_colour_that_a_viewer_shows(name, image, options, expected):
    image.save(name, **options)
    assert expected == colour(item(name, (4, 4))["pixel_values"][:, 2, 2])


def test_values_without_a_fixed_range_are_refused_rather_than_clipped():
    Image.new("F", (4, 4), 0.5).save("depth.tif")
    with pytest.raises(DataError, match="depth.tif .*32-bit"):
        read_folder(Path(), "a map")


def test_a_wide_image_keeps_its_centre_with_values_from_minus_one_to_one():
    result = Pictures([Example((stripes(RED, GREEN, BLUE),), "stripes")], (16, 16))[0]
    expected = torch.tensor([-1.0, 1.0, -1.0]).view(3, 1, 1).expand(3, 16, 16)
    torch.testing.assert_close(result["pixel_values"], expected, rtol=0, atol=0)
    assert result["caption"] == "stripes"


@pytest.mark.parametrize(
    ("original", "size", "sizes"),
    [
        ((96, 32), (16, 16), [32, 96, 0, 16, 16, 16]),
        ((40, 100), (20, 10), [100, 40, 20, 0, 10, 20]),
        ((4, 4), (8, 16), [4, 4, 0, 4, 16, 8]),
    ],
)
def test_sizes_give_the_crop_in_the_scaled_image(original, size, sizes):
    result = Pictures([Example((Image.new("RGB", original),), "")], size)[0]
    assert result["pixel_values"].shape == (3, *sizes[-2:])
    torch.testing.assert_close(result["sizes"], torch.tensor(sizes, dtype=torch.int64))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.mp4", "a.mov"])
def test_what_a_phone_stored_on_its_side_is_upright(name):
    if name in ("a.mp4", "a.mov"):
        write_video(name, [stripes(RED, BLUE)], rotation=-90)
    else:
        exif = Image.Exif()
        exif[0x0112] = 6  # Turn it clockwise to view it.
        stripes(RED, BLUE).save(name, exif=exif)
    result = item(name, (16, 32))
    assert colour(result["pixel_values"][:, 4, 8]) == RED
    assert colour(result["pixel_values"][:, 28, 8]) == BLUE
    assert result["sizes"].tolist() == [32, 16, 0, 0, 32, 16]


def test_a_video_with_wide_pixels_is_not_squeezed():
    write_video("a.mp4", [stripes(RED)], aspect=2)
    assert item("a.mp4", (16, 16))["sizes"].tolist() == [16, 32, 0, 8, 16, 16]


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "webm", "mkv", "avi", "gif", "webp", "png"])
def test_a_clip_counts_all_its_frames_and_gives_the_first_ones(suffix):
    write_clip(f"a.{suffix}", [stripes(c) for c in (RED, GREEN, BLUE, WHITE)])
    examples = read_folder(Path(), "a clip", videos=True)
    assert examples == [Example(Path(f"a.{suffix}"), "a clip", 4)]
    pixels = pickle.loads(pickle.dumps(Pictures(examples, (8, 4), frames=3)))[0]["pixel_values"]
    assert pixels.shape == (3, 3, 4, 8)
    assert [colour(pixels[:, frame, 2, 2]) for frame in range(3)] == [RED, GREEN, BLUE]


def test_without_videos_an_animation_gives_its_first_frame():
    write_clip("a.gif", [stripes(RED), stripes(BLUE)])
    examples = read_folder(Path(), "a clip")
    assert examples == [Example(Path("a.gif"), "a clip", 1)]
    assert colour(Pictures(examples, (4, 4))[0]["pixel_values"][:, 2, 2]) == RED


def test_the_preview_inside_a_photo_is_not_a_second_frame():
    stripes(RED).save("a.jpg", "MPO", save_all=True, append_images=[stripes(BLUE)])
    assert read_folder(Path(), "a photo", videos=True)[0].frames == 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_picture_is_not_taken_for_truncation(name):
    write_video(name, noise(3), sound_seconds=2)
    assert read_folder(Path(), "a clip", videos=True)[0].frames == 3


@pytest.mark.parametrize("suffix", ["mp4", "mov", "webm", "mkv", "avi", "gif", "webp", "png"])
def test_a_truncated_clip_is_named_before_training(suffix):
    path = Path(f"a.{suffix}")
    write_clip(path.name, noise(20), **({"movflags": "faststart"} if suffix == "mp4" else {}))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 5 // 8])
    with pytest.raises(DataError, match=f"{path} cannot be decoded"):
        read_folder(Path(), "a clip", videos=True)


def test_clips_with_too_few_frames_are_named_at_once():
    examples = [
        Example(Path("short.mp4"), "", 2),
        Example(Path("enough.mp4"), "", 3),
        Example((stripes(RED),), "a still"),
    ]
    with pytest.raises(DataError, match="needs 3 frames.*\n  short.mp4 has 2.\n  a still has 1.$"):
        Pictures(examples, (4, 4), frames=3)
