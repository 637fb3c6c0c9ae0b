"""Fine-tune Stable Diffusion with Lightning, and let steptally keep the numbers.

With no flags, it trains small models of the real classes on handwritten digits, with no
download. docs/guides/examples.md has the details.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline

from finetuning import small
from finetuning.batches import Batch
from finetuning.family import FineTune
from finetuning.flags import Flags
from finetuning.job import fine_tune, run_script
from finetuning.objectives import diffuse
from steptally.adapters.lightning import Tally


class StableDiffusion(FineTune):
    pipeline_class = StableDiffusionPipeline
    small_pipeline = small.sd

    def __init__(self, pipeline: Any, args: Namespace) -> None:
        super().__init__(pipeline, args)
        self.scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)

    def errors(self, latents: torch.Tensor, batch: Batch) -> torch.Tensor:
        latents = latents * self.pipeline.vae.config.scaling_factor
        noised = diffuse(latents, self.scheduler, self.precision.compute)
        text = self.text_encoder(batch["input_ids"]).last_hidden_state
        return noised.error(self.unet(noised.latents, noised.times, text).sample)


def main(argv: list[str] | None = None) -> Tally:
    args = Flags("sd", __doc__, epochs=7.5, batch_size=32, lr=3e-3).offer_text_encoder().read(argv)
    tally = Tally(epochs=args.epochs)  # steptally's one line; it goes in the Trainer's callbacks
    fine_tune(StableDiffusion, args, callbacks=[tally])
    return tally


if __name__ == "__main__":
    run_script(main)
