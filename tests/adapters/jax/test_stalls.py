"""Weights that do not train get a row, and those that only look like it get none."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from flax.training.train_state import TrainState

from steptally.adapters.jax import Tally
from steptally.adapters.jax.params import weight_fingerprints
from support import flax_training
from support.readers import record_rows

pytestmark = pytest.mark.slow

WIDTH = 32
QUIET = {"out": "run", "verbose": False}
BF16 = jnp.bfloat16


def make_params(dtype=jnp.float32, rows=WIDTH, zero_head=False):
    normal = np.random.default_rng(0).normal
    params = {
        "body": normal(0, 0.1, (WIDTH, WIDTH)),
        "extra": normal(0, 0.1, (rows, WIDTH)),
        "head": normal(0, 0.1, (WIDTH, 4)) * (not zero_head),
        "scale": np.ones(WIDTH),
        "shift": np.zeros(WIDTH),
    }
    return {name: jnp.asarray(value, dtype) for name, value in params.items()}


def used(extra, hidden, number):
    return hidden + hidden @ extra


def unused(extra, hidden, number):
    return hidden


def embedded(extra, hidden, number):
    return hidden + extra[number]


def from_step(first):
    return lambda extra, hidden, number: hidden + (number >= first) * (hidden @ extra)


def loss_of(params, batch, route):
    hidden = jnp.tanh(batch["x"] @ params["body"]) * params["scale"] + params["shift"]
    hidden = route(params["extra"], hidden, batch["number"][0])
    return jnp.mean((hidden @ params["head"] - batch["x"][:, :4]) ** 2)


def data(count):
    inputs = np.random.default_rng(1).normal(size=(count, 8, WIDTH)).astype(np.float32)
    return [{"x": x, "number": np.full(8, n, np.int32)} for n, x in enumerate(inputs, 1)]


def train(tx, route=used, steps=10, place=lambda state: state, **shape):
    """Returns the rows, and for each leaf which of its elements changed."""

    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_of)(state.params, batch, route)
        return state.apply_gradients(grads=grads), loss

    state = place(TrainState.create(apply_fn=None, params=make_params(**shape), tx=tx))
    with Tally(state, **QUIET) as tally:
        step = tally.wrap(jax.jit(step, donate_argnums=0))
        for batch in tally.batches(data(steps)):
            state, _ = step(state, batch)
    changed = jax.tree.map(np.not_equal, make_params(**shape), state.params)
    return record_rows("run", "stall"), changed


@pytest.mark.parametrize(
    ("tx", "batches"),
    [
        (optax.adam(1e-2), 10),
        (optax.sgd(0.1), 10),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=0.1)), 100),
        (optax.MultiSteps(optax.sgd(0.1), 3), 30),
    ],
    ids=["adam", "sgd", "decay", "accumulation"],
)
def test_a_leaf_with_no_gradient_is_named_once(tx, batches):
    (row,), _ = train(tx, unused, batches)
    assert (row["cause"], row["names"], row["weights"]) == ("no_gradient", ["extra"], WIDTH**2)
    assert not any(step["flags"] for step in record_rows("run", "step")[2:])


@pytest.mark.parametrize("tx", [optax.adamw(1e-5), optax.sgd(1e-5)], ids=["adamw", "sgd"])
@pytest.mark.parametrize("place", [lambda state: state, flax_training.sharded], ids=["one", "all"])
def test_updates_that_round_away_are_found(tx, place):
    (row,), changed = train(tx, dtype=BF16, place=place)
    moved = np.concatenate([changed[name].ravel() for name in ("body", "extra", "head")])
    assert (row["cause"], row["dtype"], row["weights"]) == ("rounding", "bf16", len(moved))
    assert row["moved"] == pytest.approx(moved.mean(), abs=0.05)


def with_master(inner):
    def init(params):
        master = jax.tree.map(lambda p: p.astype(jnp.float32), params)
        return master, inner.init(master)

    def update(grads, state, params):
        updates, rest = inner.update(grads, state[1])
        master = optax.apply_updates(state[0], updates)
        return jax.tree.map(jnp.subtract, master, params), (master, rest)

    return optax.GradientTransformation(init, update)


def one_at_a_rate_of_zero():
    parts = {"on": optax.sgd(0.1), "off": optax.sgd(optax.linear_schedule(0, 1, 1, 100))}
    return optax.partition(parts, {n: "off" if n == "extra" else "on" for n in make_params()})


WARM_UP = optax.linear_schedule(0.0, 1e-3, 4000)
HEALTHY = {
    "a zero layer": lambda: train(optax.adamw(WARM_UP), zero_head=True),
    "a rate of zero": lambda: train(optax.inject_hyperparams(optax.adam)(0.0), zero_head=True),
    "one rate of zero": lambda: train(one_at_a_rate_of_zero()),
    "a low rate in fp32": lambda: train(optax.sgd(1e-6)),
    "bf16 at a high rate": lambda: train(optax.adam(1e-3), dtype=BF16),
    "bf16 in a warm-up": lambda: train(optax.adam(WARM_UP), steps=40, dtype=BF16),
    "accumulation": lambda: train(optax.MultiSteps(optax.adam(1e-2), 16), steps=160),
    "master weights": lambda: train(with_master(optax.sgd(1e-5, 0.9)), dtype=BF16),
    "an embedding": lambda: train(optax.adam(1e-2), embedded, dtype=BF16, rows=5000),
    "one without moments": lambda: train(optax.sgd(0.5), embedded, dtype=BF16, rows=5000),
    "a sharded one": lambda: train(
        optax.adam(1e-2), lambda e, h, n: h + e[-n], place=flax_training.sharded, rows=400
    ),
    "a late layer": lambda: train(optax.adam(1e-2), from_step(19), 20),
    "a frozen layer": lambda: train(
        optax.selective_transform(
            optax.adam(1e-2), freeze_mask={name: name == "extra" for name in make_params()}
        ),
        unused,
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_has_no_row(case):
    assert HEALTHY[case]()[0] == []


def test_a_stall_is_withdrawn_when_a_gradient_comes_after_all():
    rows, _ = train(optax.adam(1e-2), from_step(100), 130)
    assert [(row["step"], row["weights"]) for row in rows] == [(64, WIDTH**2), (128, 0)]


def test_a_healthy_run_is_looked_at_in_its_first_step_only(monkeypatch):
    monkeypatch.setitem(QUIET, "sync", "step")  # or the loop may look again before it has read
    looks, take = [], weight_fingerprints.take
    monkeypatch.setattr(weight_fingerprints, "take", lambda *args: looks.append(1) or take(*args))
    train(optax.adam(1e-2), steps=70)
    assert len(looks) == 2  # one of them to compile the program


@pytest.mark.parametrize("form", ["bare", "pmap"])
def test_bare_parameters_are_found_in_what_the_step_returns(form):
    tx, params, batches = optax.adam(1e-2), make_params(), data(10)
    state = tx.init(params)

    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss_of)(params, batch, unused), state)
        return state, optax.apply_updates(params, updates)

    if form == "pmap":
        params, state = jax_utils.replicate((params, state))
        batches = list(map(flax_training.split, batches))
    with Tally(params, tx=tx, **QUIET) as tally:
        step = tally.wrap(jax.pmap(step) if form == "pmap" else jax.jit(step))
        for batch in tally.batches(batches):
            state, params = step(params, state, batch)
    assert [row["names"] for row in record_rows("run", "stall")] == [["extra"]]


def test_among_many_like_layers_the_right_ones_are_named():
    tx, params = optax.adam(1e-2), {f"w{n:02}": jnp.ones(2) for n in range(37)}
    state, skipped = tx.init(params), ["w00", "w17", "w36"]

    @jax.jit
    def step(params, state, batch):
        grads = {name: jnp.full(2, float(name not in skipped)) for name in params}
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    with Tally(params, tx=tx, **QUIET) as tally:
        for batch in tally.batches(data(10)):
            params, state = tally.wrap(step)(params, state, batch)
    assert [row["names"] for row in record_rows("run", "stall")] == [skipped]


def test_an_nnx_model_is_read_in_place():
    model = flax_training.NnxNet()
    model.spare = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
    with Tally(model, optimizer, **QUIET) as tally:
        step = tally.wrap(nnx.jit(flax_training.nnx_step))
        for batch in tally.batches(flax_training.batches(10)):
            step(model, optimizer, batch)
    assert [row["names"] for row in record_rows("run", "stall")] == [["spare.bias", "spare.kernel"]]
