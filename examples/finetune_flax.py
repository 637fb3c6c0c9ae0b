"""Train a small text-to-image diffusion model with Flax, and let steptally keep the numbers.

It learns to draw handwritten digits from their names, with no download. docs/guides/examples.md has
the details.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training.train_state import TrainState
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from small_flax import TextEncoder, UNet, tokenize

from steptally import ConfigError, EpochSampler, step_budget
from steptally.adapters.jax import Tally

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
BATCH_SIZE = 32
HELD_OUT = 197  # of 1,797, which leaves 50 batches
EVALUATE_EVERY = 200
SAMPLING_STEPS = 25

Tree = dict[str, Any]


def load_data() -> tuple[Tree, Tree]:
    """The UCI handwritten digits, with values from -1 to 1: to train on, and held out."""
    digits = load_digits()
    data = {
        "pixel_values": digits.images[..., None].astype(np.float32) / 8 - 1,
        "input_ids": tokenize([NAMES[digit] for digit in digits.target]),
    }
    return take(data, slice(HELD_OUT, None)), take(data, slice(HELD_OUT))


def take(data: Tree, rows: Any) -> Tree:
    return {name: values[rows] for name, values in data.items()}


def one_epoch(data: Tree, epoch: int) -> Iterator[Tree]:
    sampler = EpochSampler(len(data["input_ids"]))
    sampler.set_epoch(epoch)
    return (take(data, rows) for rows in np.reshape(list(sampler), (-1, BATCH_SIZE)))


@jax.jit
def initial_params(batch: Tree) -> Tree:
    text, text_encoder = TextEncoder().init_with_output(jax.random.key(0), batch["input_ids"])
    unet = UNet().init(jax.random.key(1), batch["pixel_values"], jnp.zeros(len(text)), text)
    return {"unet": unet["params"], "text_encoder": text_encoder["params"]}


def predict(params: Tree, noisy: jax.Array, level: jax.Array, input_ids: jax.Array) -> Any:
    text = TextEncoder().apply({"params": params["text_encoder"]}, input_ids)
    return UNet().apply({"params": params["unet"]}, noisy, level, text)


def signal_and_noise(level: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosine schedule: how much of the image, and of the noise, a noisy image holds."""
    angle = level[:, None, None, None] * jnp.pi / 2
    return jnp.cos(angle), jnp.sin(angle)


@jax.jit
def diffusion_loss(params: Tree, batch: Tree, key: jax.Array) -> jax.Array:
    images, (level_key, noise_key) = batch["pixel_values"], jax.random.split(key)
    level = jax.random.uniform(level_key, (len(images),))
    noise = jax.random.normal(noise_key, images.shape)
    a, b = signal_and_noise(level)
    velocity = predict(params, a * images + b * noise, level, batch["input_ids"])
    return jnp.mean((velocity - (a * noise - b * images)) ** 2)


def params_of(states: dict[str, TrainState]) -> Tree:
    return {name: state.params for name, state in states.items()}


@partial(jax.jit, donate_argnums=0)
def train_step(
    states: dict[str, TrainState], frozen: Tree, batch: Tree
) -> tuple[dict[str, TrainState], jax.Array]:
    key = jax.random.fold_in(jax.random.key(2), states["unet"].step)
    loss, grads = jax.value_and_grad(lambda trained: diffusion_loss(trained | frozen, batch, key))(
        params_of(states)
    )
    return {name: states[name].apply_gradients(grads=grads[name]) for name in states}, loss


@jax.jit
def sample(params: Tree, input_ids: jax.Array) -> Any:
    """Deterministic DDIM, from pure noise."""

    def denoise(noisy: jax.Array, level: jax.Array) -> tuple[jax.Array, None]:
        level = jnp.full(len(noisy), level)
        (a, b), velocity = signal_and_noise(level), predict(params, noisy, level, input_ids)
        images, noise = jnp.clip(a * noisy - b * velocity, -1, 1), b * noisy + a * velocity
        a, b = signal_and_noise(level - 1 / SAMPLING_STEPS)
        return a * images + b * noise, None

    noise = jax.random.normal(jax.random.key(3), (len(input_ids), 8, 8, 1))
    return jax.lax.scan(denoise, noise, jnp.arange(SAMPLING_STEPS, 0, -1) / SAMPLING_STEPS)[0]


def save_samples(params: Tree, path: Path) -> None:
    """Three rows, each from "zero" to "nine"."""
    pixels = (np.asarray(sample(params, tokenize(NAMES * 3)))[..., 0] + 1) * 127.5
    grid = Image.new("L", (800, 240))
    for index, image in enumerate(pixels.clip(0, 255).astype(np.uint8)):
        tile = ImageOps.expand(Image.fromarray(image).resize((64, 64)), 8)
        grid.paste(tile, (80 * (index % 10), 80 * (index // 10)))
    grid.save(path)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--epochs", type=float, default=40.5, help="passes over the data (default: 40.5)")
    add("--train-text-encoder", action="store_true", help="train it along with the UNet")
    add("--out", type=Path, default=Path("runs/flax"), help="for all output (default: runs/flax)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> Tally:
    args = parse_arguments(argv)
    data, held_out = load_data()
    size = len(data["input_ids"])

    # The same number as the tally's, so the schedule ends with the run.
    steps = step_budget(args.epochs, dataset_size=size, batch_size=BATCH_SIZE)
    tx = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    frozen = initial_params(take(data, slice(1)))
    states = {
        name: TrainState.create(apply_fn=None, params=frozen.pop(name), tx=tx)
        for name in (["unet", "text_encoder"] if args.train_text_encoder else ["unet"])
    }

    def evaluate() -> None:
        loss = diffusion_loss(params_of(states) | frozen, held_out, jax.random.key(4))
        print(f"held-out loss {loss:.4f}")

    evaluate()
    with Tally(
        states,
        frozen=frozen,
        epochs=args.epochs,
        dataset_size=size,
        out=args.out,
        loggers=["console", "csv", "tensorboard"],
        log_every=100,
    ) as tally:
        step = tally.wrap(train_step)
        for number, batch in enumerate(tally.batches(partial(one_epoch, data)), 1):
            states, _ = step(states, frozen, batch)
            if number % EVALUATE_EVERY == 0 or number == steps:
                with tally.pause("eval"):
                    evaluate()

    params = params_of(states) | frozen
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "params.msgpack").write_bytes(serialization.to_bytes(params))
    save_samples(params, args.out / "samples.png")
    print(f"Saved {args.out / 'params.msgpack'} and {args.out / 'samples.png'}.")
    return tally


if __name__ == "__main__":
    try:
        main()
    except ConfigError as error:
        raise SystemExit(f"error: {error}") from None
