"""Each family's counts, against the tensors that really changed, and what it saves and plans."""

import math

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from support.fine_tunes import FAMILIES, WITH_TEXT_ENCODER, fine_tune, planned
from support.training import snapshot

pytestmark = pytest.mark.slow

DENOISER = {"flux": "transformer", "wan": "transformer"}
#: SDXL reads the last layer but one, and this encoder's pooled output not at all.
UNREACHED = ("text_encoder.encoder.layers.1.", "text_encoder.final_layer_norm.")

CHOICES = [
    (family, [*lora, *text])
    for family in FAMILIES
    for lora in ([], ["--lora"])
    for text in ([], ["--train-text-encoder"])
    if family in WITH_TEXT_ENCODER or not text
]
SAVINGS = "--accumulate 2 --gradient-checkpointing --cache-latents"
CHOICES += [
    (family, [*more.split(), *["--train-text-encoder"] * (family in WITH_TEXT_ENCODER)])
    for family in FAMILIES
    for more in (
        "--precision bf16-mixed",
        f"--precision bf16-mixed --lora --rank 2 {SAVINGS}",
        f"--precision bf16-true {SAVINGS}",
        "--precision bf16-true --lora",
    )
]


def trained_parts(family, chosen):
    encoders = ["text_encoder", *["text_encoder_2"] * (family == "sdxl")]
    return [DENOISER.get(family, "unet"), *encoders * ("--train-text-encoder" in chosen)]


def reloaded(folders, family, out):
    if not (out / "lora").exists():
        return DiffusionPipeline.from_pretrained(out / "pipeline")
    pipeline = DiffusionPipeline.from_pretrained(folders / family)
    pipeline.load_lora_weights(out / "lora", adapter_name="default")
    return pipeline


@pytest.mark.parametrize(
    ("family", "chosen"), CHOICES, ids=[" ".join([name, *flags]) for name, flags in CHOICES]
)
def test_total_weights_is_what_changed_what_is_saved_and_what_was_planned(
    folders, flags, family, chosen
):
    summary, watch, out = fine_tune(family, *flags(family), *chosen)
    lora, parts, changed = "--lora" in chosen, trained_parts(family, chosen), watch.changed()
    assert summary["steps"] == math.ceil(1.2 * (3 if "--accumulate" in chosen else 5))

    unreached = {}
    if family == "sdxl" and "text_encoder" in parts:
        unreached = {
            name: weight.numel()
            for name, weight in watch.after.items()
            if name.startswith(UNREACHED) and (".lora_" in name) == lora
        }
        assert unreached
        assert not unreached.keys() & changed.keys()
    trained = changed | unreached
    assert {name.partition(".")[0] for name in trained} == set(parts)
    assert all((".lora_" in name) == lora for name in trained)
    assert summary["total_weights"] == sum(trained.values())
    for part in parts:
        size = sum(n for name, n in trained.items() if name.startswith(f"{part}."))
        assert summary[f"weights/{part}"] == size
    frozen = sum(weight.numel() for name, weight in watch.after.items() if name not in trained)
    assert summary["frozen_weights"] == frozen
    assert ("flops/vae" in summary) == ("--cache-latents" not in chosen)

    pipeline = reloaded(folders, family, out)
    saved = {f"{p}.{n}": w for p in parts for n, w in snapshot(getattr(pipeline, p)).items()}
    assert all(torch.equal(saved[name], watch.after[name].float()) for name in trained)
    assert Image.open(out / "samples.png").getbbox() is not None

    plan = planned(family, *flags(family), *chosen)
    assert not any("batch_size=" in note for note in plan["notes"])
    counts = [name for name in summary if "weights" in name]
    assert {name: plan[name] for name in [*counts, "steps"]} == {
        name: summary[name] for name in [*counts, "steps"]
    }
    assert [plan[f"memory/{kind}"] for kind in ("weights", "gradients", "optimizer")] == [
        watch.weight_bytes,
        watch.gradient_bytes,
        watch.optimizer_bytes,
    ]
    if "--accumulate" not in chosen:  # there the run's mean includes an epoch's short last step
        work = [name for name in summary if name.startswith("flops")]
        assert [plan[name] for name in work] == pytest.approx([summary[name] for name in work])
        assert sum(plan[name] for name in work) == pytest.approx(2 * plan["flops_per_step"])


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_count_in_full_though_half_get_no_gradient_in_the_first_step(flags, family):
    summary, watch, _ = fine_tune(family, *flags(family), "--lora", "--epochs", "0.2")
    adapters = {name: weight for name, weight in watch.after.items() if ".lora_" in name}
    assert (summary["steps"], summary["total_weights"]) == (
        1,
        sum(weight.numel() for weight in adapters.values()),
    )
    for name, weight in adapters.items():
        decay_alone = watch.before[name] * (1 - 0.01 * 0.01)
        assert torch.allclose(weight, decay_alone) == (".lora_A." in name)


def test_in_pure_bf16_a_small_rate_moves_few_of_the_weights_that_count(flags):
    summary, watch, _ = fine_tune("sd", *flags("sd"), "--precision", "bf16-true", "--lr", "1e-5")
    unet = [name for name in watch.after if name.startswith("unet.")]
    moved = sum(int((watch.after[name] != watch.before[name]).sum()) for name in unet)
    assert summary["total_weights"] == sum(watch.after[name].numel() for name in unet)
    assert 0 < moved < summary["total_weights"] / 4
