"""The script's own error and Ctrl-C pass through, and leave a whole record and nothing else."""

import signal

import pytest
from transformers import TrainerCallback

from support.readers import Logged, record_rows
from support.scripts import BATCH, STEPS, InJax, InLightning, InTransformers, in_adapters


def assert_cleaned_up(script, before, logged, steps):
    assert script.traces() == before
    assert [row["step"] for row in record_rows("run", "step")] == list(range(1, steps + 1))
    last = record_rows("run")[-1]
    assert (last["kind"], last.get("completed")) == ("end", False)
    assert script.tally.summary()["steps"] == steps
    assert max(logged.series("samples").values(), default=0) == steps * BATCH


def assert_an_error_passes_through(kind, place, steps):
    error, logged = KeyError("the script's own"), Logged()

    def at(reached, script):
        if (reached, script.batches) == (place, steps):
            raise error

    script = kind(at, out="run", loggers=logged, gradient_norm=kind is not InJax)
    before = script.traces()
    with pytest.raises(KeyError) as raised:
        script.train()
    assert raised.value is error and error.__context__ is None
    assert_cleaned_up(script, before, logged, steps)


@in_adapters()
@pytest.mark.parametrize(
    ("place", "steps"), [("data", 0), ("step", 0), ("step", 7), ("validation", 5)]
)
def test_the_scripts_error_passes_through(kind, place, steps):
    assert_an_error_passes_through(kind, place, steps)


@in_adapters("lightning", "transformers")
def test_an_error_in_another_callback_as_training_starts(kind):
    assert_an_error_passes_through(kind, "start", 0)


@in_adapters()
@pytest.mark.parametrize("place", ["step", "batch_size_fn"])
def test_a_real_sigint_passes_through_also_from_within_our_code(kind, place):
    def at(reached, script):
        if (reached, script.batches) == (place, 7):
            signal.raise_signal(signal.SIGINT)

    def size(batch):
        at("batch_size_fn", script)
        return BATCH

    script = kind(at, out="run", loggers=(logged := Logged()), batch_size_fn=size)
    before = script.traces()
    with pytest.raises(SystemExit if kind is InLightning else KeyboardInterrupt) as raised:
        script.train()
    if kind is InLightning:  # which exits in its place
        assert isinstance(raised.value.__context__, KeyboardInterrupt)
    assert_cleaned_up(script, before, logged, 7)


@in_adapters()
def test_an_error_after_the_last_step_leaves_every_step(kind):
    def at(place, script):
        if place == "end":
            raise KeyError("the script's own")

    script = kind(at, out="run")
    before = script.traces()
    with pytest.raises(KeyError, match="the script's own"):
        script.train()
    assert script.traces() == before
    assert len(record_rows("run", "step")) == STEPS and record_rows("run")[-1]["kind"] == "end"


@pytest.mark.parametrize(("place", "steps"), [("eval_on_start", 0), ("on_epoch_begin", 10)])
def test_ctrl_c_outside_an_epoch_of_the_hugging_face_trainer(place, steps):
    class Interrupting(TrainerCallback):
        def on_prediction_step(self, args, state, *_, **__):
            if place == "eval_on_start":
                signal.raise_signal(signal.SIGINT)

        def on_epoch_begin(self, args, state, *_, **__):
            if state.global_step == steps:
                signal.raise_signal(signal.SIGINT)

    script = InTransformers(out="run", loggers=(logged := Logged()))
    script.trainer.args.eval_on_start = True
    script.trainer.add_callback(Interrupting())
    before = script.traces()
    with pytest.raises(KeyboardInterrupt):
        script.train()
    assert_cleaned_up(script, before, logged, steps)
