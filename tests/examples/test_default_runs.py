"""Each fine-tune with no flags, as a new user runs it."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from support import ROOT
from support.fork_server import run_python
from support.readers import csv_scalars, tensorboard_scalars

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.cuda.is_available(), reason="the pictures' thresholds are for a CPU run"
    ),
]


def run(family, epochs, batch_size, denoiser):
    """The tiles of its picture, by row and column, as 8 x 8 RGB from 0 to 1."""
    script = ROOT / "examples" / f"finetune_{family}.py"
    done = run_python(script)
    assert done.returncode == 0, done.stderr
    assert "TallyWarning" not in done.stderr
    out, steps = Path("runs", family), math.ceil(epochs * math.ceil((1797 - 64) / batch_size))
    assert f"steptally: {steps} steps" in done.stdout
    assert 0 < float(re.search(r"MFU +([\d.]+)%", done.stdout)[1]) < 100
    first, last = map(float, re.findall(r"held-out loss ([\d.]+)", done.stdout))
    assert last < first / 2

    trained = getattr(DiffusionPipeline.from_pretrained(out / "pipeline"), denoiser)
    for scalars in (csv_scalars(out), tensorboard_scalars(out)):
        assert list(scalars["tally/step_time"]) == [*range(49, steps - 1, 50), steps - 1]
        assert scalars["tally/total_weights"][steps - 1] == trained.num_parameters()

    grid = np.array(Image.open(out / "samples.png")) / 255
    tiles = grid.reshape(-1, 80, 10, 80, 3).swapaxes(1, 2)[:, :, 8:72, 8:72]
    return tiles.reshape(-1, 10, 8, 8, 8, 8, 3).mean((3, 5))


def read_as(tiles):
    """By the nearest real digits, whatever the contrast."""
    images, labels = load_digits(return_X_y=True)
    reader = KNeighborsClassifier(metric="correlation").fit(images, labels)
    return reader.predict(tiles.max(-1).reshape(-1, 64)).reshape(tiles.shape[:-3])


@pytest.mark.parametrize(
    ("family", "epochs", "denoiser"),
    [("sd", 7.5, "unet"), ("sdxl", 6.5, "unet"), ("flux", 8.5, "transformer")],
)
def test_the_run_stops_at_its_budget_and_draws_the_digits_asked_for(family, epochs, denoiser):
    tiles = run(family, epochs, 32, denoiser)
    assert (read_as(tiles) == np.arange(10)).sum() >= 15  # of 30; chance would give 3


def test_dreambooth_draws_its_subject_in_red_and_the_class_as_before():
    tiles = run("dreambooth", 3.8, 16, "unet")
    redness = (tiles[..., 0] - tiles[..., 1]).mean((2, 3))
    assert redness[0].min() > 0.1 > redness[1:].max()
    assert (read_as(tiles[0]) == 7).sum() >= 6  # of 10
    assert (read_as(tiles[1:]) == np.arange(10)).sum() >= 7  # of 20


def test_wan_draws_digits_that_move_to_the_right():
    tiles = run("wan", 3.2, 16, "transformer")
    ink = (tiles.mean(-1) - 0.35).clip(0).sum(2)
    centres = (ink * np.arange(8)).sum(-1) / ink.sum(-1)
    assert (np.diff(centres.mean(1)) > 0.2).all()  # the data moves by 0.5 a frame
    assert (read_as(tiles[2]) == np.arange(10)).sum() >= 4  # of 10
    assert Image.open("runs/wan/samples.gif").n_frames == 5
