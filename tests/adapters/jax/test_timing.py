"""On a CPU, JAX queues its work as it does on an accelerator. The references are the test's own
stopwatch around finished work, and lengths so far apart that load cannot confuse them."""

import functools
import gc
import re
import sys
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from pytest import approx

from steptally import TallyWarning
from steptally.adapters.jax import Tally
from support.flax_training import (
    DEVICES,
    NnxNet,
    batches,
    make_mesh,
    make_state,
    nnx_step,
    pmap_step,
    several_devices,
    sharded,
    split,
    train,
    train_step,
)
from support.readers import Logged, record_rows

pytestmark = pytest.mark.slow


@functools.partial(jax.jit, static_argnums=1)
def work(value, turns=40):
    """Tens of milliseconds on the device, and microseconds to queue."""
    matrix = jnp.full((256, 256), value)
    return value + 0 * jax.lax.fori_loop(0, turns, lambda _, m: jnp.tanh(m @ m), matrix)[0, 0]


def slow_step(state, batch):
    return train_step(state, {"x": batch["x"] * work(1.0 + 0 * batch["x"][0, 0])})


def slow_nnx_step(model, optimizer, batch):
    nnx_step(model, optimizer, {"x": batch["x"] * work(1.0 + 0 * batch["x"][0, 0])})


def linen(function, state=None):
    def make(**options):
        box = [state() if state else make_state()]
        tally = Tally(box[0], **options)
        step = tally.wrap(function())

        def run(batch):
            result = step(box[0], batch)
            box[0] = result[0] if isinstance(result, tuple) else result
            return box[0].step

        return tally, run

    return make


def in_place(**options):
    model = NnxNet()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    tally = Tally(model, optimizer, **options)
    step = tally.wrap(nnx.jit(slow_nnx_step, donate_argnums=(0, 1)))
    return tally, lambda batch: step(model, optimizer, batch) or optimizer.step.get_value()


def two_programs():
    forward, update = jax.jit(train_step), jax.jit(slow_step)
    return lambda state, batch: (update(state, batch)[0], forward(state, batch)[1])


LOOPS = {
    "jit": linen(lambda: jax.jit(slow_step)),
    "donated": linen(lambda: jax.jit(slow_step, donate_argnums=0)),
    "no loss": linen(lambda: jax.jit(lambda s, b: slow_step(s, b)[0], donate_argnums=0)),
    "a schedule": linen(
        lambda: jax.jit(slow_step, donate_argnums=0),
        lambda: make_state(optax.adam(optax.linear_schedule(0.01, 0, 20))),
    ),
    "two programs": linen(two_programs),
    "nnx": in_place,
}


@functools.cache
def queues_donating_calls():
    """On a CPU, an older JAX waits for such a call by itself."""
    step = jax.jit(lambda value: work(work(value)), donate_argnums=0)
    value = step(jnp.zeros(())).block_until_ready()
    start = time.perf_counter()
    for _ in range(8):
        value = step(value)
    queuing = time.perf_counter() - start
    value.block_until_ready()
    return queuing < (time.perf_counter() - start) / 2


@pytest.mark.parametrize("loop", LOOPS)
def test_deferred_mode_gives_device_time_while_the_host_runs_ahead(loop):
    can_run_ahead = loop in ("jit", "two programs") or queues_donating_calls()
    tally, run = LOOPS[loop](steps=10, log_every=1, loggers=Logged())
    with tally:
        for index, batch in enumerate(tally.batches(batches())):
            counter = run(batch)
            if index == 0:
                counter.block_until_ready()
                start = time.perf_counter()
            if index == 9 and can_run_ahead:
                assert not counter.is_ready() and tally.summary()["steps"] < 6
        counter.block_until_ready()
        stopwatch = (time.perf_counter() - start) / 9
    summary = tally.summary()
    assert summary["step_time"] == approx(stopwatch, rel=0.2)
    assert summary["time/compute"] > 0.8 * summary["step_time"]
    phases = [summary[f"time/{phase}"] for phase in ("data", "compute", "other")]
    assert sum(phases) == approx(summary["step_time"])


def test_step_mode_waits_for_each_step():
    tally, run = LOOPS["jit"](steps=4, sync="step")
    counter = jnp.zeros(()).block_until_ready()
    with tally:
        for index, batch in enumerate(tally.batches(batches())):
            assert counter.is_ready() and tally.summary()["steps"] == index
            counter = run(batch)


@pytest.mark.parametrize("kind", ["pmap", "sharded"])
def test_a_step_on_all_devices_is_timed_to_its_end(kind):
    def slow_pmap_step(state, batch):
        return pmap_step(state, {"x": batch["x"] * work(1.0 + 0 * batch["x"][0, 0])})

    state, step, place = sharded(make_state()), jax.jit(slow_step), sharded
    if kind == "pmap":
        state, place = jax_utils.replicate(make_state()), split
        step = jax.pmap(slow_pmap_step, "devices", donate_argnums=0)
    data = [place(batch) for batch in batches(8, 2 * DEVICES)]
    for batch in data[:2]:  # the second call has the placement that a step gives the state
        state, _ = jax.block_until_ready(step(state, batch))
    with Tally(state, steps=10) as tally:
        step = tally.wrap(step)
        for index, batch in enumerate(tally.batches(data)):
            state, loss = step(state, batch)
            if index == 0:
                loss.block_until_ready()
                start = time.perf_counter()
        stopwatch = (time.perf_counter() - start) / 7
    assert loss.is_ready()
    assert tally.summary()["step_time"] == approx(stopwatch, rel=0.2)


@pytest.mark.parametrize(("load", "hidden"), [(0.001, True), (0.3, False)])
def test_data_is_the_time_for_which_the_device_waited(load, hidden):
    def slow_data():
        for batch in batches():
            time.sleep(load)
            yield batch

    tally = Tally(make_state(), steps=5, out="run")
    train(tally, make_state(), slow_data, jax.jit(slow_step))
    waits = [row["phases"]["data"] for row in record_rows("run", "step")]
    assert waits[-1] == 0 if hidden else 0.1 < waits[-1] < load + 0.1


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_pause_keeps_its_host_time_and_its_queued_work_out_of_the_steps(wrapped):
    state = make_state()
    evaluate = jax.jit(lambda x: work(x, 400))
    evaluate(1.0).block_until_ready()
    with Tally(state, steps=6, out="run") as tally:
        step = tally.wrap(jax.jit(train_step))
        evaluate = tally.wrap(evaluate) if wrapped else evaluate
        step(state, batches(1)[0])  # compiled ahead of the loop
        for index, batch in enumerate(tally.batches(batches())):
            state, loss = step(state, batch)
            if index == 2:
                with tally.pause("eval"):
                    result = evaluate(1.0)
                assert not result.is_ready()
            if index == 4:
                result.block_until_ready()
                with tally.pause("checkpoint"):
                    time.sleep(0.3)
    pauses = {row["name"]: row["time"] for row in record_rows("run", "span")}
    summary = tally.summary()
    assert 5 * summary["step_time"] < min(pauses.values()) / 2
    # A pause starts once the device has finished the steps before it, a little into the sleep.
    assert pauses["checkpoint"] > 0.2
    assert (summary["steps"], summary["loss"]) == (6, float(loss)) and summary["goodput"] < 0.25


def test_a_phase_has_the_device_time_of_what_it_queued():
    state = make_state()
    work(1.0).block_until_ready()
    with Tally(state, steps=5) as tally:
        step = tally.wrap(jax.jit(train_step))
        for batch in tally.batches(batches()):
            with tally.phase("encode"):
                work(1.0)
            state, _ = step(state, batch)
    assert 0.7 < tally.summary()["time/encode"] / tally.summary()["step_time"] <= 1


def test_eta_expects_pauses_at_their_rate_so_far():
    state, logged = make_state(), Logged()
    with Tally(state, steps=8, loggers=logged, log_every=4, sync="step", out="run") as tally:
        step = tally.wrap(jax.jit(train_step))
        for index, batch in enumerate(tally.batches(batches())):
            state, _ = step(state, batch)
            with tally.pause("eval"):
                time.sleep(0.1 * (index % 2))
    paused = sum(row["time"] for row in record_rows("run", "span")[:4])
    assert logged.series("eta") == approx({3: 4 * logged.series("step_time")[3] + paused, 7: 0})


def slow_to_compile(state, batch):
    time.sleep(0.3)  # only while it is traced
    return train_step(state, batch)


def test_compilation_stays_out_of_the_step_time_and_a_recompilation_is_explained():
    data = batches(samples=14)
    tally = Tally(make_state(), epochs=2, out="run")
    with pytest.warns(TallyWarning) as caught:
        train(tally, make_state(), data, jax.jit(slow_to_compile))
    (message,) = [str(w.message) for w in caught if w.category is TallyWarning]
    assert "slow_to_compile was compiled again in step 4" in message
    assert "batch['x'] changed shape from (4, 4) to (2, 4)" in message
    summary = tally.summary()
    assert summary["recompilations"] == 1 and summary["samples"] == 28
    assert summary["warmup_time"] > 0.3 > 6 * summary["step_time"]
    assert [row["step"] for row in record_rows("run", "step") if row["flags"]] == [1, 4]
    rows = record_rows("run", "compile")
    assert [(row["step"], row["time"] > 0.3, "cause" in row) for row in rows] == [
        (1, True, False),
        (4, True, True),
    ]


def on_first_device(x):
    return jax.device_put(x, jax.devices()[0])


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (np.float32(1), np.float16(1), "scale changed dtype from float32 to float16"),
        (1.0, np.float32(1), "scale changed dtype from weak float32 to float32"),
        (np.float32(1), on_first_device, "scale changed placement from uncommitted to .*0"),
        ({"a": 1.0}, {"b": 1.0}, "scale changed its structure"),
    ],
)
def test_a_recompilation_names_the_argument_and_what_changed(before, after, cause):
    def step(state, batch, scale, count):
        return train_step(state, {"x": batch["x"] * sum(jax.tree.leaves(scale)) + 0 * count})

    after = after(before) if callable(after) else after
    state = make_state()
    with (
        pytest.warns(TallyWarning, match=f"step 5, for .* s: {cause}[^;]*$"),
        Tally(state) as tally,
    ):
        step = tally.wrap(jax.jit(step, donate_argnums=0))
        for index, batch in enumerate(tally.batches(batches(5))):
            state, _ = step(state, batch, after if index == 4 else before, index)


def test_a_static_argument_that_changes_each_step_gets_one_warning_and_no_step_time():
    state = make_state()
    with pytest.warns(TallyWarning, match="index changed value from 0 to 1") as caught:  # noqa: SIM117
        with Tally(state, steps=8) as tally:
            step = tally.wrap(jax.jit(lambda s, b, index: train_step(s, b), static_argnums=2))
            for index, batch in enumerate(tally.batches(batches())):
                state, _ = step(state, batch, index)
    summary = tally.summary()
    assert sum(w.category is TallyWarning for w in caught) == 1
    assert summary["recompilations"] == 7 and "step_time" not in summary
    assert "step_time is absent: each step after warm-up recompiled." in summary["notes"]


@several_devices
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_state_that_a_step_first_puts_on_the_mesh_is_named_without_a_warning(api):
    model, state = NnxNet(), make_state()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    tally = Tally(state) if api == "linen" else Tally(model, optimizer)
    with tally:
        step = tally.wrap(jax.jit(lambda state, b: train_step(state, b)))
        in_place = tally.wrap(nnx.jit(lambda model, o, b: nnx_step(model, o, b)))
        for batch in tally.batches([sharded(b, make_mesh()) for b in batches(3, DEVICES)]):
            if api == "linen":
                state, _ = step(state, batch)
            else:
                in_place(model, optimizer, batch)
    cause = r"step 2, .*: (state|model)\..* changed placement from uncommitted to \d+ devices"
    assert tally.summary()["recompilations"] == 1
    assert re.search(cause, tally.summary()["notes"][0])


def test_wrapping_anew_and_a_second_functions_first_call_are_no_recompilations():
    state, step, other = make_state(), jax.jit(train_step), jax.jit(slow_to_compile)
    with Tally(state, steps=6) as tally:
        for index, batch in enumerate(tally.batches(batches())):
            state, _ = tally.wrap(other if index == 3 else step)(state, batch)
    assert "recompilations" not in tally.summary() and 4 * tally.summary()["step_time"] < 0.3


def test_a_step_that_is_not_wrapped_has_no_time():
    state, step = make_state(), jax.jit(slow_step)
    with Tally(state, steps=4) as tally:
        for batch in tally.batches(batches()):
            state, _ = step(state, batch)
    summary = tally.summary()
    assert (summary["steps"], summary["samples"]) == (4, 16)
    assert not {"step_time", "warmup_time", "time/data", "goodput"} & summary.keys()
    assert any("tally.wrap" in note for note in summary["notes"])


def test_no_state_or_batch_is_kept_alive_and_no_thread_outlives_the_run():
    def data():
        for batch in batches(6):
            yield jax.device_put(batch)

    state, watched = make_state(optax.adam(optax.linear_schedule(0.1, 0, 9))), []
    frozen = {"w": jnp.ones((8, 8))}
    with Tally(state, frozen=frozen, steps=6, loggers="csv") as tally:
        step = tally.wrap(jax.jit(lambda state, batch: (*train_step(state, batch), batch["x"] * 2)))
        watched.append(weakref.ref(frozen.pop("w")))
        for batch in tally.batches(data):
            gc.collect()
            assert [ref() for ref in watched if ref() is not None] == []
            old = (state.params["body"]["kernel"], state.opt_state[0].mu["body"]["kernel"])
            state, _, large = step(state, batch)
            watched += map(weakref.ref, (*old, batch["x"], large))
            del old, large, batch
    assert [t.name for t in threading.enumerate() if t.name.startswith("steptally")] == []


def test_a_host_too_busy_to_see_the_device_finish_gets_a_note():
    def busy_data():
        for batch in batches():
            end = time.perf_counter() + 0.2
            while time.perf_counter() < end:
                pass
            yield batch

    tally, interval = Tally(make_state(), steps=8), sys.getswitchinterval()
    sys.setswitchinterval(10)  # so that no other thread gets a turn
    try:
        train(tally, make_state(), busy_data, jax.jit(slow_step))
    finally:
        sys.setswitchinterval(interval)
    assert tally.summary()["step_time"] == approx(0.2, rel=0.3)
    assert any("too busy to notice" in note for note in tally.summary()["notes"])


def test_steps_whose_ends_are_seen_together_share_their_time():
    state, interval = make_state(), sys.getswitchinterval()
    with Tally(state, steps=8, out="run") as tally:
        step = tally.wrap(jax.jit(slow_step))
        for index, batch in enumerate(tally.batches(batches())):
            state, loss = step(state, batch)
            if index == 0:
                loss.block_until_ready()
            if index == 7:
                sys.setswitchinterval(60)  # no other thread gets a turn while the device works
                try:
                    while not loss.is_ready():
                        pass
                finally:
                    sys.setswitchinterval(interval)
    times = [row["time"] for row in record_rows("run", "step")[-4:]]
    assert min(times) > tally.summary()["step_time"] / 5


def test_a_loop_that_reads_its_own_loss_has_the_same_phases_and_no_such_note():
    state = make_state()
    with Tally(state, steps=10) as tally:
        step = tally.wrap(jax.jit(slow_step))
        for batch in tally.batches(batches()):
            state, loss = step(state, batch)
            float(loss)
    summary = tally.summary()
    assert summary["time/compute"] > 0.8 * summary["step_time"]
    assert not any("too busy" in note for note in summary["notes"])


def test_a_phase_inside_a_jitted_function_does_nothing():
    def step(state, batch):
        with tally.phase("traced"):
            return train_step(state, batch)

    state, first, later = make_state(), jax.jit(train_step), jax.jit(step)
    with Tally(state, steps=5, out="run") as tally:
        for index, batch in enumerate(tally.batches(batches())):
            state, _ = tally.wrap(later if index > 1 else first)(state, batch)
    assert "step_time" in tally.summary() and record_rows("run", "span") == []
