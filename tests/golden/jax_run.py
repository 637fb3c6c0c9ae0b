"""The script that test_jax.py runs. It leaves a record in `run`, and the rest in attempts.json."""

import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from support.devices import VirtualTime
from support.readers import Logged

TICK = 1 / 64


class DrainedTime(VirtualTime):
    """Real work takes no virtual time, since it has always finished when the clock is read."""

    def __call__(self):
        jax.block_until_ready(jax.live_arrays())
        return self.now


clock = DrainedTime()


def weights(*shape):
    return jnp.asarray(np.sin(1 + np.arange(np.prod(shape), dtype=np.float32)).reshape(shape))


def new_state():
    params = {"embedding": weights(16, 4), "body": weights(4, 8), "head": weights(8, 1)}
    groups = {
        "frozen": optax.set_to_zero(),
        "body": optax.sgd(optax.linear_schedule(2**-7, 0.0, 128)),
        "top": optax.sgd(2**-8),
    }
    tx = optax.partition(groups, {"embedding": "frozen", "body": "body", "head": "top"})
    return TrainState.create(apply_fn=None, params=params, tx=optax.MultiSteps(tx, 2))


def loss_of(params, batch):
    hidden = jnp.tanh(params["embedding"][batch["input_ids"]] @ params["body"])
    return jnp.mean((hidden @ params["head"] - 1) ** 2)


@jax.jit
def update(state, batch):
    loss, grads = jax.value_and_grad(loss_of)(state.params, batch)
    return state.apply_gradients(grads=grads), {"loss": loss, "grad_norm": optax.tree.norm(grads)}


def train_step(state, batch):
    if not isinstance(state.step, jax.core.Tracer):
        clock.sleep(24 * TICK)
    return update(state, batch)


class Loader:
    def __len__(self):
        return 61

    def __iter__(self):
        for index in range(len(self)):
            clock.sleep(TICK * (1 + index % 3))
            yield {"input_ids": np.outer([2 * index, 2 * index + 1], np.arange(1, 7)) % 16}


def train(state):
    """Returns the state after step 66, the summary and the logger's calls."""
    from steptally.adapters.jax import Tally

    saved, logged = None, Logged()
    options = {"out": "run", "loggers": logged, "peak_tflops": 1e-6, "gradient_norm": True}
    with Tally(state, epochs=2.3, log_every=25, **options) as tally:
        step = tally.wrap(train_step)
        for batch in tally.batches(Loader()):
            number = int(state.step) + 1
            if number % 24 == 5:
                tally.timer("chores").start()
                with tally.phase("prepare"):
                    clock.sleep(TICK)
                    with tally.phase("data"):
                        clock.sleep(2 * TICK)
                tally.timer("chores").stop()
            state, _ = step(state, batch)
            clock.sleep(TICK)
            if number % 60 == 0:
                with tally.pause("validation"):
                    step(state, batch)
            if number == 132:
                with tally.pause("checkpoint"):
                    clock.sleep(3)
                    saved = state
    return saved, (tally.summary(), logged.calls)


if __name__ == "__main__":
    time.perf_counter = clock  # before steptally is imported
    saved, first = train(new_state())
    Path("attempts.json").write_text(json.dumps([first, train(saved)[1]]))
