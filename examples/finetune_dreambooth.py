"""Teach Stable Diffusion a subject with DreamBooth, and let steptally keep the numbers.

Each image of the subject comes with one of its class, so that the model keeps what it knew. With
no flags, the subject is a red seven among handwritten digits. docs/guides/examples.md has the
details.
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import torch
from finetune_sd import StableDiffusion
from PIL import Image

from finetuning import pipelines, small
from finetuning.batches import Batch
from finetuning.digits import digits, red_sevens
from finetuning.flags import Flags, at_least, positive
from finetuning.folders import read_folder
from finetuning.job import fine_tune, run_script
from finetuning.pictures import Example
from finetuning.precision import Precision
from finetuning.processes import starts_afresh
from finetuning.samples import draw
from steptally import ConfigError
from steptally.adapters.lightning import Tally


class DreamBooth(StableDiffusion):
    small_pipeline = small.sd_in_colour

    def errors(self, latents: torch.Tensor, batch: Batch) -> torch.Tensor:
        instance, prior = super().errors(latents, batch).chunk(2)
        return instance + float(self.args.prior_weight) * prior

    @classmethod
    def read_examples(cls, args: Namespace) -> list[list[Example]]:
        if args.data:
            instances = read_folder(args.data, args.instance_prompt)
        else:
            instances = red_sevens(8 + args.held_out, args.instance_prompt or "*7")
        if args.class_data:
            return [instances, read_folder(args.class_data, args.class_prompt)]
        if args.model and args.class_prompt:
            return [instances, cls.draw_class_images(args)]
        if args.class_prompt or (args.model and args.data):
            raise ConfigError(
                "Prior preservation needs images of the subject's class. Pass --class-data, or "
                'have a --model draw them for a --class-prompt such as "a photo of a dog".'
            )
        return [instances, digits()]

    @classmethod
    def draw_class_images(cls, args: Namespace) -> list[Example]:
        """With the model as it is before training."""
        if args.plan:
            return [Example((Image.new("RGB", (8, 8)),), args.class_prompt)] * args.class_images
        folder = args.out / "class_images"
        paths = [folder / f"{number}.png" for number in range(args.class_images)]
        if starts_afresh(args):
            print(f"Drawing {len(paths):,} class images in {folder}.")
            folder.mkdir(parents=True, exist_ok=True)
            precision = Precision(args.precision)
            pipeline = pipelines.load(cls.pipeline_class, args.model, precision)
            pipeline.safety_checker = None  # its false alarms would be black class images
            pipelines.prepare_to_draw(pipeline, precision)
            images = draw(pipeline, [args.class_prompt] * len(paths), cls.shape(pipeline, args, []))
            for path, image in zip(paths, images, strict=True):
                image.save(path)
        return [Example(path, args.class_prompt) for path in paths]


def main(argv: list[str] | None = None) -> Tally:
    flags = Flags("dreambooth", __doc__, epochs=3.8, batch_size=16, lr=3e-3).offer_text_encoder()
    add = flags.add_argument
    add("--instance-prompt", help='for all of --data, such as "a photo of sks dog"')
    add("--class-prompt", help='for all class images, such as "a photo of a dog"')
    add("--class-data", type=Path, help="a folder of class images (default: --model draws them)")
    add("--class-images", type=at_least(1), default=100, help="how many it draws (default: 100)")
    add("--prior-weight", type=positive, default=1.0, help="of the class's loss (default: 1)")
    args = flags.read(argv)
    tally = Tally(epochs=args.epochs)  # steptally's one line; it goes in the Trainer's callbacks
    fine_tune(DreamBooth, args, callbacks=[tally])
    return tally


if __name__ == "__main__":
    run_script(main)
