"""Published figures: Stable Diffusion 1.5 at full size, and the MFU of large language models."""

import csv

import pytest
import torch
from pytest import approx
from torch import nn

from support import SHARED
from support.flops import Task, by_module, noise, tallied

pytestmark = pytest.mark.slow

UNET_FORWARD, UNET_STEP, LORA_STEP = 803_273_441_280, 2_406_773_063_680, 1_714_413_622_272
VAE_ENCODING = 1_116_658_466_816


class FromMeta(torch.autograd.Function):
    """Gives a loss on the CPU for a result that has no data."""

    @staticmethod
    def forward(ctx, result):
        return torch.zeros(())

    @staticmethod
    def backward(ctx, grad):
        return torch.empty((), device="meta")


class WithoutData(Task):
    """Its models stay on the meta device, where a full-size step takes no memory."""

    def __init__(self, forward, **parts):
        gain = nn.Parameter(torch.ones(()))
        super().__init__(lambda t, _: FromMeta.apply(forward(t).sum()) * t.gain, gain=gain, **parts)

    def _apply(self, function, recurse=True):
        return self


def meta(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("trained", "expected"), [("all", UNET_STEP), ("lora", LORA_STEP), ("none", UNET_FORWARD)]
)
def test_stable_diffusion_has_its_reference_flops_by_module(trained, expected):
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from peft import LoraConfig

    with torch.device("meta"):
        unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        )
        unet.requires_grad_(trained == "all")
        if trained == "lora":
            unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))

    def forward(task):
        with torch.no_grad():
            latents = task.vae.encode(meta(1, 3, 512, 512)).latent_dist.mean
        return task.unet(latents, meta(1), meta(1, 77, 768)).sample

    task = WithoutData(forward, unet=unet, vae=vae.requires_grad_(False))
    assert by_module(tallied(task, [noise(1, 1)])) == {"unet": expected, "vae": VAE_ENCODING}


def published_rows():
    file = SHARED / "data" / "mfu.csv"
    if not file.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{file.name} is not present"))]
    rows = csv.DictReader(file.read_text().splitlines())
    return [pytest.param(row, id=row["model"]) for row in rows]


@pytest.mark.parametrize("row", published_rows())
def test_the_mfu_formula_gives_the_published_figure(row, virtual_time):
    """One step is one sequence on one device, at the published rate."""
    number = {name: float(row[name] or 0) for name in row.keys() - {"model", "source"}}
    length = number["seq_len"]
    per_token = 6 * number["params"] + 12 * number["layers"] * number["attention_width"] * length

    def forward(task, x):
        virtual_time.sleep(length * number["devices"] / number["tokens_per_second"])
        return task.layer(x)

    summary = tallied(
        Task(forward, layer=nn.Linear(2, 2)),
        [noise(1, 2)] * 3,
        flops_per_step=per_token * length,
        peak_tflops=number["peak_tflops"],
    )
    assert summary["mfu"] == approx(number["published_mfu"], abs=0.002)
