"""Fine-tune Stable Diffusion XL with Lightning, and let steptally keep the numbers.

Its UNet reads two text encoders, a pooled embedding, and each image's size and crop. With no
flags, it trains small models on handwritten digits. docs/guides/examples.md has the details.
"""

from __future__ import annotations

import torch
from diffusers import StableDiffusionXLPipeline
from finetune_sd import StableDiffusion

from finetuning import small
from finetuning.batches import Batch
from finetuning.flags import Flags
from finetuning.job import fine_tune, run_script
from finetuning.latents import standardize
from finetuning.objectives import diffuse
from steptally.adapters.lightning import Tally


class SDXL(StableDiffusion):
    pipeline_class = StableDiffusionXLPipeline
    small_pipeline = small.sdxl
    text_encoders = ("text_encoder", "text_encoder_2")

    def errors(self, latents: torch.Tensor, batch: Batch) -> torch.Tensor:
        config = self.pipeline.vae.config
        if config.latents_mean is not None and config.latents_std is not None:
            latents = standardize(latents, config)
        noised = diffuse(latents * config.scaling_factor, self.scheduler, self.precision.compute)

        first = self.text_encoder(batch["input_ids"], output_hidden_states=True)
        second = self.text_encoder_2(batch["input_ids_2"], output_hidden_states=True)
        # The last layer but one of each. So the first encoder's last layer gets no gradient.
        text = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        added = {"text_embeds": second.text_embeds, "time_ids": batch["sizes"]}
        prediction = self.unet(noised.latents, noised.times, text, added_cond_kwargs=added).sample
        return noised.error(prediction)


def main(argv: list[str] | None = None) -> Tally:
    flags = Flags("sdxl", __doc__, epochs=6.5, batch_size=32, lr=3e-3).offer_text_encoder()
    args = flags.read(argv)
    tally = Tally(epochs=args.epochs)  # steptally's one line; it goes in the Trainer's callbacks
    fine_tune(SDXL, args, callbacks=[tally])
    return tally


if __name__ == "__main__":
    run_script(main)
