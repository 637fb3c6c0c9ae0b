import io
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from steptally import ConfigError, EpochSampler, TallyWarning
from steptally.adapters.torch import Tally
from support.loops import plain, run, train
from support.readers import record_rows
from support.training import Stream, loader, same_weights

QUIET = {"out": False, "verbose": False}


def sampled(n=22, **options):
    return loader(n, sampler=EpochSampler(n), **options)


def epoch_of(batches, accumulate):
    return [len(range(batches)[i : i + accumulate]) for i in range(0, batches, accumulate)]


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 5), st.integers(10, 30))
def test_epochs_end_on_the_formulas_step_and_each_ends_its_last_step(batches, accumulate, tenths):
    summary, updates, _ = run(loader(2 * batches), epochs=tenths / 10, accumulate=accumulate)
    epoch = epoch_of(batches, accumulate)
    steps = math.ceil(Fraction(tenths, 10) * len(epoch))
    assert updates == (epoch * 3)[:steps]
    assert (summary["steps"], summary["samples"]) == (steps, 2 * sum(updates))
    assert (summary["epoch"], summary["progress"]) == (steps / len(epoch), 1)


@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 4), st.booleans())
def test_samples_end_on_the_first_step_that_reaches_them(samples, n, accumulate, as_list):
    data = list(loader(n, 3)) if as_list else loader(n, 3)
    summary, updates, model = run(data, samples=samples, accumulate=accumulate)
    before_last = sum(map(len, model.seen[: -updates[-1]]))
    assert before_last < samples <= len(model.samples) == summary["samples"]


def test_260_samples_in_batches_of_16_by_two_are_9_steps_that_end_at_epoch_1():
    summary, updates, _ = run(loader(260, 16), epochs=1, accumulate=2)
    assert (len(updates), summary["steps"], summary["epoch"]) == (9, 9, 1.0)


def test_data_with_no_length_still_ends_its_last_step_with_its_last_batch():
    _, updates, model = run(DataLoader(Stream(10), 2), steps=5, accumulate=3)
    assert updates == [3, 2, 3, 2, 3]
    assert model.samples == [*range(10), *range(10), *range(6)]


def test_an_endless_stream_has_the_epochs_that_were_declared():
    _, updates, model = run(DataLoader(Stream(), 2), epochs=1.5, dataset_size=10, accumulate=3)
    assert (updates, model.samples) == ([3, 2, 3], list(range(16)))


def test_with_no_budget_each_call_is_one_pass_and_epochs_add_up():
    (model, optimizer), data = plain(), loader(10)
    with Tally(model, optimizer, accumulate=2, **QUIET) as tally:
        updates = [train(tally, model, optimizer, tally.batches(data)) for _ in range(3)]
    assert updates == [[2, 2, 1]] * 3
    assert (tally.summary()["steps"], tally.summary()["epoch"]) == (9, 3)


def test_the_budget_and_should_step_hold_with_measuring_off(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("STEPTALLY", "0")
    summary, updates, _ = run(loader(10), epochs=1.5, accumulate=2, out=None, verbose=True)
    assert updates == [2, 2, 1, 2, 2]
    assert summary == {"steps": 5, "notes": ["nothing is measured, because STEPTALLY=0."]}
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])


def test_step_is_that_of_the_current_batch_and_then_the_steps_done():
    with Tally(torch.nn.Identity(), steps=3, accumulate=2, **QUIET) as tally:
        assert (tally.step, tally.should_step) == (0, False)
        assert [tally.step for _ in tally.batches(loader())] == [1, 1, 2, 2, 3, 3]
    assert tally.step == 3


@pytest.mark.parametrize("before_training", [True, False])
def test_a_loop_that_is_left_and_entered_again_loses_and_repeats_no_batch(before_training):
    (model, optimizer), data = plain(), loader(20)
    with Tally(model, optimizer, epochs=1, **QUIET) as tally:
        for batch in tally.batches(data):
            if before_training and tally.step == 4:
                break
            train(tally, model, optimizer, [batch])
            if tally.step == 4:
                break
        assert tally.step == len(model.seen)
        train(tally, model, optimizer, tally.batches(data))
    assert model.samples == list(range(20))
    assert tally.summary()["steps"] == 10


@pytest.mark.parametrize(
    "data",
    [sampled, lambda: sampled(num_workers=1), lambda: list(loader(22)), lambda: Lengthless()],
    ids=["sampler", "workers", "list", "no length"],
)
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resumed_run_sees_the_samples_of_an_unbroken_one(data, stop):
    whole, updates, unbroken = run(data(), steps=7, accumulate=4)
    model, optimizer = plain()
    with Tally(model, optimizer, steps=7, accumulate=4, out="run", verbose=False) as first:
        for batch in first.batches(data()):
            train(first, model, optimizer, [batch])
            if first.should_step and first.step == stop:
                torch.save(first.state_dict(), saved := io.BytesIO())
                break
    with Tally(model, optimizer, steps=7, accumulate=4, out="run", verbose=False) as second:
        second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        assert train(second, model, optimizer, second.batches(data())) == updates[stop:]
    assert model.seen == unbroken.seen
    assert [second.summary()[name] for name in ("steps", "samples")] == [7, whole["samples"]]
    headers = record_rows("run", "header")
    assert [(h["run"], h["attempt"]) for h in headers] == [(headers[0]["run"], n) for n in (1, 2)]
    assert [row["step"] for row in record_rows("run", "step")] == list(range(1, 8))


class Lengthless:
    def __iter__(self):
        return iter(loader(22))


def test_start_step_resumes_with_no_state():
    whole, updates, unbroken = run(sampled(), epochs=2.5, accumulate=4)
    summary, rest, model = run(sampled(), epochs=2.5, accumulate=4, start_step=4)
    assert (rest, model.seen) == (updates[4:], unbroken.seen[sum(updates[:4]) :])
    assert summary["samples"] == whole["samples"] == len(unbroken.samples)


def test_a_state_saved_within_a_step_is_that_of_the_last_update():
    model, optimizer = plain()
    with Tally(model, optimizer, steps=2, accumulate=2, **QUIET) as tally:
        steps = []
        for batch in tally.batches(loader()):
            steps.append(tally.state_dict()["position"]["steps"])
            train(tally, model, optimizer, [batch])
            steps.append(tally.state_dict()["position"]["steps"])
    assert steps == [0, 0, 0, 1, 1, 1, 1, 2]


def test_a_finished_run_trains_nothing_and_says_so():
    with pytest.warns(TallyWarning, match="already reached"):
        summary, updates, model = run(loader(), steps=3, start_step=3)
    assert (summary["steps"], updates) == (3, [])
    assert same_weights(model, plain()[0])


@pytest.mark.parametrize(
    ("accumulate", "every", "advice"), [(None, 4, "accumulate=4"), (4, 4, "tally.should_step")]
)
def test_a_loop_that_updates_at_other_times_than_counted_is_told(accumulate, every, advice):
    model, optimizer = plain()
    tally = Tally(model, optimizer, epochs=3, accumulate=accumulate, **QUIET)
    with pytest.warns(TallyWarning, match=advice) as warned, tally:
        for index, batch in enumerate(tally.batches(loader(10)), 1):
            model(*batch).backward()
            if index % every == 0:
                optimizer.step()
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m, o: Tally(o, m), "SGD as its model"),
        (lambda m, o: Tally(m, m, o), "Plain where an optimizer belongs"),
        (lambda m, o: Tally({"model": m, "n": 3}, o), "dict as its model"),
        (lambda m, o: Tally(m, o, start_step=-1), "start_step=-1"),
        (lambda m, o: Tally(m, o, replicas=0), "replicas=0"),
        (lambda m, o: Tally(m, o, epochs=1).batches(Lengthless()), "needs the length"),
        (lambda m, o: Tally(m, o, epochs=1).batches([]), "has no batches"),
        (lambda m, o: Tally(m, o).load_state_dict({"version": 2}), "upgrade steptally"),
        (lambda m, o: Tally(m, o).load_state_dict(o.state_dict()), "not a state from Tally"),
    ],
)
def test_bad_configuration_is_an_error_that_leaves_no_record(attempt, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        attempt(*plain())
    assert list(tmp_path.iterdir()) == []


def test_a_state_cannot_be_loaded_once_batches_are_drawn():
    with Tally(*plain(), steps=3, **QUIET) as tally:
        tally.batches(loader())
        with pytest.raises(ConfigError, match="Load it before"):
            tally.load_state_dict(tally.state_dict())


@pytest.mark.parametrize(("epochs", "steps"), [(1.5, 6), (0.5, 2)])
def test_8_batches_by_two_for_a_fraction_of_epochs(epochs, steps):
    assert run(sampled(16), epochs=epochs, accumulate=2)[1] == [2] * steps


def test_a_budget_of_1000_steps_with_two_optimizers_is_1000_turns():
    model, turns = plain()[0], 0
    optimizers = [torch.optim.SGD(part.parameters()) for part in (model.body, model.head)]
    with Tally(model, *optimizers, steps=1000, **QUIET) as tally:
        for batch in tally.batches(loader()):
            model(*batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            turns += 1
    assert turns == tally.summary()["steps"] == 1000
