"""The diffusion examples, run in this process on small saved pipelines, and watched."""

import importlib
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lightning
import pytest
import torch
from PIL import Image

from support.training import snapshot

FAMILIES = {
    "sd": "StableDiffusion",
    "sdxl": "SDXL",
    "dreambooth": "DreamBooth",
    "flux": "Flux",
    "wan": "Wan",
}
WITH_TEXT_ENCODER = ("sd", "sdxl", "dreambooth")
IMAGES = 10


def script(family):
    return importlib.import_module(f"finetune_{family}")


def module_class(family):
    return getattr(script(family), FAMILIES[family])


def write_folders(root):
    """A pipeline for each family, and ten captioned images and clips of mixed sizes and modes."""
    captions = [f"n{n}" + "!" * (n % 3) for n in range(IMAGES)]
    for family in FAMILIES:
        torch.manual_seed(0)
        module_class(family).small_pipeline(captions).save_pretrained(root / family)
    (root / "images").mkdir()
    (root / "clips").mkdir()
    rows = []
    for n, caption in enumerate(captions):
        pixels = torch.randint(256, (6, 20 + n, 24, 3), dtype=torch.uint8).numpy()
        first, *others = map(Image.fromarray, pixels)
        first.convert(("RGB", "L", "RGBA")[n % 3]).save(root / "images" / f"{n}.PNG")
        rows.append(json.dumps({"file_name": f"{n}.PNG", "text": caption}))
        first.save(root / "clips" / f"{n}.gif", save_all=True, append_images=others)
        (root / "clips" / f"{n}.txt").write_text(caption)
    (root / "images" / "metadata.jsonl").write_text("\n".join(rows), encoding="utf-8-sig")


def flags_for(root, family):
    """Ten rows in batches of two, so five steps an epoch."""
    flags = ["--model", root / family, "--data", root / ("clips" if family == "wan" else "images")]
    if family == "dreambooth":
        flags += ["--instance-prompt", "sks", "--class-data", root / "images"]
    return [*map(str, flags), "--lr", "0.01", "--batch-size", "2"]


class Watch(lightning.Callback):
    """What really happened to the module. With `stop_at`, the run dies after that step."""

    def __init__(self, stop_at=None):
        self.stop_at, self.batches = stop_at, []

    def on_train_start(self, trainer, module):
        self.module, self.before = module, snapshot(module)

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.stop_at:
            raise MemoryError
        self.batches.append(batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradient_bytes = sum(p.grad.nbytes for p in module.parameters() if p.grad is not None)

    def on_train_end(self, trainer, module):
        self.after = snapshot(module)
        self.weight_bytes = sum(t.nbytes for t in (*module.parameters(), *module.buffers()))
        states = trainer.optimizers[0].state.values()
        self.optimizer_bytes = sum(tensor.nbytes for state in states for tensor in state.values())

    def changed(self):
        """The size of each tensor that did."""
        return {n: p.numel() for n, p in self.after.items() if not torch.equal(p, self.before[n])}


class Run(NamedTuple):
    summary: dict
    watch: Watch
    out: Path


def fine_tune(family, *flags, out="out", stop_at=None, on_gpu=False):
    from finetuning import job

    watch, make_trainer = Watch(stop_at), job.make_trainer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            job, "make_trainer", lambda args, others: make_trainer(args, [*others, watch])
        )
        patch.setattr("finetuning.samples.STEPS", 2)
        if not on_gpu:
            patch.setattr(lightning, "Trainer", partial(lightning.Trainer, accelerator="cpu"))
            patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        tally = script(family).main([*flags, "--out", out])
    return Run(tally.summary(), watch, Path(out))


def planned(family, *flags):
    """The summary of what `--plan` prints."""
    from finetuning import job

    plans, plan = [], job.plan_fine_tune
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "plan_fine_tune", lambda *args: plans.append(plan(*args)) or plans[0])
        script(family).main([*flags, "--plan"])
    return plans[0].summary()
