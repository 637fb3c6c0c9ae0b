import os
import subprocess
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from flax import jax_utils

from steptally import ConfigError, TallyWarning
from steptally.adapters.jax import Tally
from steptally.adapters.jax.timing import clocks
from support import ROOT
from support.flax_training import batches, make_state, sharded, train, train_step
from support.readers import Logged, csv_scalars, record_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("place", [lambda tree: tree, sharded], ids=["one device", "sharded"])
def test_weights_are_bit_identical_and_the_step_is_traced_once(place):
    tx, traces = optax.adamw(optax.linear_schedule(0.1, 0.01, 9)), []

    def run(tally):
        def counted(state, batch):
            traces.append(tally)
            return train_step(state, batch)

        state = place(make_state(tx))
        kept = (jax.tree.map(lambda x: x.sharding, state), None) if place is sharded else None
        step = jax.jit(counted, donate_argnums=0, out_shardings=kept)
        data = [place(batch) for batch in batches(6)]
        if tally is not None:
            return train(tally, state, data, step)[0]
        for batch in data:
            state, _ = step(state, batch)
        return state

    tally = Tally(make_state(tx), loggers="csv", log_every=1)
    assert jax.tree.all(jax.tree.map(np.array_equal, run(None), run(tally)))
    assert traces == [None, tally]


@pytest.mark.parametrize("error", [KeyError("the script's own"), KeyboardInterrupt()])
def test_the_scripts_exception_passes_and_what_was_measured_is_kept(error):
    state, logged = make_state(), Logged()
    tally = Tally(state, steps=9, loggers=logged, log_every=2, out="run")
    with pytest.raises(type(error)) as caught, tally:
        step = tally.wrap(jax.jit(train_step))
        for index, batch in enumerate(tally.batches(batches())):
            state, _ = step(state, batch)
            if index == 4:
                raise error
    assert caught.value is error
    assert logged.series("samples") == {1: 8, 3: 16, 4: 20}
    assert record_rows("run", "end")[0]["completed"] is False
    assert [t.name for t in threading.enumerate() if t.name.startswith("steptally")] == []


def test_ctrl_c_as_the_clock_notes_the_end_of_a_step_passes_through(monkeypatch):
    error, state = KeyboardInterrupt(), make_state()

    def interrupted():
        if sys._getframe(1).f_code.co_name != "_stamp":
            return time.perf_counter()
        monkeypatch.setattr(clocks, "time", time)
        raise error

    with pytest.raises(KeyboardInterrupt) as caught, Tally(state, steps=9, out="run") as tally:
        step = tally.wrap(jax.jit(train_step))
        for index, batch in enumerate(tally.batches(batches())):
            state, loss = jax.block_until_ready(step(state, batch))
            if index == 4:
                queue = tally._loop._hooks.clock
                queue.wait(queue.mark())
                monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=interrupted))
                queue.follow(loss)
    assert caught.value is error
    assert len(record_rows("run", "step")) >= 4
    assert [t.name for t in threading.enumerate() if t.name.startswith("steptally")] == []


@pytest.mark.parametrize(
    ("broken", "absent"),
    [
        ("private.stage_of", {"learning_rate"}),
        ("params.frozen_leaves._run", {"total_weights", "learning_rate"}),
        ("timing.clocks.behind", {"step_time", "loss", "learning_rate"}),
        ("timing.compilations._traits", set()),
        ("throughput.batch_sizes.array_shapes", {"samples"}),
        ("hooks.StepOutputs", {"step_time", "loss", "learning_rate", "samples"}),
    ],
)
def test_a_fault_of_ours_gets_one_warning_and_the_budget_holds(broken, absent, monkeypatch):
    monkeypatch.setattr(f"steptally.adapters.jax.{broken}", lambda *args: 1 / 0)
    with pytest.warns(TallyWarning, match="ZeroDivisionError") as caught:
        tally = Tally(make_state(), epochs=1.2)
        state, _, _ = train(tally, make_state(), batches(5))
    assert sum(w.category is TallyWarning for w in caught) == 1
    assert int(state.step) == tally.summary()["steps"] == 6
    every = {"total_weights", "learning_rate", "step_time", "loss", "samples"}
    assert every - tally.summary().keys() == absent


def test_accumulation_that_cannot_be_read_is_asked_for(monkeypatch):
    monkeypatch.setattr("steptally.adapters.jax.private.stage_of", lambda update: 1 / 0)
    state = make_state(optax.MultiSteps(optax.sgd(0.1), 2)).replace(step=2)
    with pytest.warns(TallyWarning), pytest.raises(ConfigError, match="Pass accumulate="):
        Tally(state, steps=3)
    with pytest.warns(TallyWarning), Tally(state, steps=3, accumulate=2) as tally:
        assert len(list(tally.batches(batches()))) == 4


def test_the_wrapped_step_can_still_be_lowered_and_traced_and_outlives_the_run():
    state, batch = make_state(), batches(1)[0]
    with Tally(state) as tally:
        step = tally.wrap(tally.wrap(jax.jit(train_step)))
        assert step.__name__ == "train_step" and step.lower(state, batch).as_text()
        jax.eval_shape(step, state, batch)
        step(state, batch)
    assert int(step(state, batch)[0].step) == tally.summary()["steps"] == 1
    with pytest.raises(ConfigError, match="Make a new Tally"):
        tally.batches([batch])


def test_batches_read_by_a_prefetching_thread_keep_the_budget_and_give_no_wrong_times():
    state = make_state()
    with pytest.warns(TallyWarning, match="prefetch inside"), Tally(state, steps=4) as tally:
        step = tally.wrap(jax.jit(train_step))
        with ThreadPoolExecutor(1) as pool:
            for batch in pool.submit(list, tally.batches(batches())).result():
                state, _ = step(state, batch)
    assert int(state.step) == tally.summary()["steps"] == 4
    assert "step_time" not in tally.summary()


def test_prefetching_inside_the_data_is_measured():
    def data():
        split = (jax.tree.map(lambda x: x[None], batch) for batch in batches(5))
        return jax_utils.prefetch_to_device(split, 2, jax.devices()[:1])

    state = jax_utils.replicate(make_state(), jax.devices()[:1])
    tally = Tally(state, epochs=1.2, dataset_size=20)
    train(tally, state, data, jax.pmap(train_step))
    assert (tally.summary()["steps"], tally.summary()["samples"]) == (6, 24)


def start_script(code, *arguments, before=""):
    preamble = (
        "import sys\nfrom support.flax_training import *\nfrom steptally.adapters.jax import *\n"
    )
    return subprocess.Popen(
        [sys.executable, "-c", before + preamble + textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), "JAX_NUM_CPU_DEVICES": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_script_with_no_with_block_is_flushed_as_it_dies_and_loads_no_torch():
    code = """
    state = make_state()
    tally = Tally(state, steps=9, loggers="csv", out="run")
    step = tally.wrap(jax.jit(train_step))
    for index, batch in enumerate(tally.batches(batches())):
        state, _ = step(state, batch)
        if index == 2:
            raise KeyError("torch" in sys.modules)
    """
    script = start_script(code)
    _, errors = script.communicate(timeout=120)
    assert (script.returncode, errors.splitlines()[-1]) == (1, "KeyError: False")
    assert csv_scalars("run")["tally/samples"] == {2: 12}
    assert record_rows("run", "end")[0]["completed"] is False
