"""`steptally compare`, on records whose true difference is known, and on real runs."""

import json
import random

import pytest
import torch
from pytest import approx

from steptally import ParamCount
from steptally.adapters.torch import Tally
from steptally.analysis import compare
from steptally.analysis.cli import main
from steptally.rows import DevicePeak
from support.loops import plain
from support.records import steps, write
from support.training import loader


def record(folder, compute=0.9, count=120, seed=0, noise=0.02, drift=0.0, samples=8, **more):
    """With `drift`, each step's error carries over into the next."""
    draw, error, phases = random.Random(f"{folder}{seed}"), 0.0, []
    for _ in range(count):
        error = drift * error + draw.gauss(0, noise)
        phases.append({"data": 0.1, "compute": compute * (1 + error)})
    rows = steps(phases, samples=samples, flops={"bf16": samples * 1e11})
    first = [DevicePeak("bf16", 2.0, "given"), more.pop("weights", ParamCount(9, 2, {"a": 9}))]
    write([*first, *rows], folder=folder, **more)
    return folder


def test_each_metric_has_its_change_and_the_timed_ones_an_interval():
    b = record("b", compute=1.15, weights=ParamCount(11, 0, {"a": 9, "b": 2}))
    changes = compare(record("a"), b).changes
    truths = {
        "step_time": 0.25,
        "time/compute": 0.25 / 0.9,
        "samples_per_second": -0.2,
        "mfu": -0.2,
    }
    for name, truth in truths.items():
        change = changes[name]
        assert change.low < change.change < change.high < change.low + 0.04
        assert change.change == approx(truth, abs=0.01)
    assert changes["time/data"].change == approx(0)
    assert (changes["total_weights"].change, changes["total_weights"].low) == (approx(2 / 9), None)
    assert (changes["weights/b"].a, changes["weights/b"].b) == (None, 2)


@pytest.mark.parametrize("drift", [0.0, 0.9, 0.99])
def test_the_interval_holds_the_truth_though_neighbouring_steps_are_alike(drift):
    """At 0.99 an error lasts about 100 steps, which is longer than a stretch."""
    held = 0
    for seed in range(60):
        a, b = (
            record(f"{side}{seed}", compute, count=400, drift=drift)
            for side, compute in (("a", 0.9), ("b", 1.0))
        )
        change = compare(a, b).time
        held += change.low <= 0.1 <= change.high
    assert held >= 54


@pytest.mark.parametrize(
    ("compute", "noise", "status", "words"),
    [
        (1.1, 0.02, 3, "B is slower than A"),
        (0.93, 0.02, 0, "not shown to be over 5% slower"),
        (0.7, 0.02, 0, "B is faster than A"),
        (0.9, 0.02, 0, "cannot be told from A"),
        (0.98, 0.3, 0, "the noise leaves room"),
    ],
)
def test_fail_over_fails_only_on_a_slowdown_beyond_the_noise(compute, noise, status, words, capsys):
    runs = record("a", noise=noise), record("b", compute, noise=noise)
    assert main(["compare", *runs, "--fail-over", "5%"]) == status
    out, error = capsys.readouterr()
    assert words in out and ("That is over 5%" in error) == bool(status)
    assert main(["compare", *runs]) == 0


def test_steps_of_another_size_are_judged_by_the_sample():
    comparison = compare(record("a"), record("b", compute=1.5, samples=16))
    assert comparison.setup == {"batch_size": (8, 16)}
    assert (comparison.unit, comparison.time.change) == ("sample", approx(-0.2, abs=0.01))
    assert comparison.time.low < comparison.time.change < comparison.time.high
    assert not comparison.is_slower() and compare("b", "a").is_slower(0.2)


@pytest.mark.parametrize("limit", ["5", "0.05", "-5%", "nan%", "five"])
def test_a_limit_that_is_no_percentage_is_refused(limit, capsys):
    assert main(["compare", record("a"), record("b"), f"--fail-over={limit}"]) == 1
    assert "Pass one such as 5%" in capsys.readouterr().err


@pytest.mark.parametrize("count", [0, 1, 4])
def test_too_few_steps_give_no_interval_and_do_not_pass_the_check(count, capsys):
    runs = record("a"), record("b", count=count)
    assert main(["compare", *runs]) == 0 and compare(*runs).time.low is None
    assert main(["compare", *runs, "--fail-over", "5%"]) == 1
    assert "at least 4 timed steps" in capsys.readouterr().err


def test_json_has_the_set_up_and_says_what_is_unfinished(capsys):
    a = record("a", setup={"torch": "2.13", "device": "H100"})
    b = record("b", 2.0, setup={"torch": "2.14", "device": "H100", "x\n": 1}, end=False)
    assert main(["compare", a, b, "--json", "--fail-over", "5%"]) == 3
    found = json.loads(capsys.readouterr().out)
    assert found["setup"] == {"torch": {"a": "2.13", "b": "2.14"}, "x\n": {"a": None, "b": 1}}
    assert found["notes"] == ["B was killed, or is still running."]
    assert found["time"]["change"] == found["changes"]["step_time"]["change"]


def test_real_runs_show_their_batch_size_precision_and_phase(virtual_time):
    for out, size, dtype, wait in (("a", 2, torch.float32, 1), ("b", 4, torch.bfloat16, 3)):
        model, optimizer = plain()
        with Tally(model.to(dtype), optimizer, steps=12, out=out, verbose=False) as tally:
            for index, x in tally.batches(loader(100, size)):
                with tally.phase("augment"):
                    virtual_time.sleep(wait)
                model(index, x.to(dtype)).backward()
                optimizer.step()
    comparison = compare("a", "b")
    assert comparison.setup.keys() == {"batch_size", "precision"}
    assert comparison.changes["time/augment"].change == approx(2)
    assert "B is slower than A: +50.0% time per sample" in str(comparison)
