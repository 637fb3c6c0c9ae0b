"""`profile=`, and the same window when `steptally nsight --run` asks for it."""

import contextlib
import gzip
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from steptally import TallyWarning
from steptally.adapters import jax as for_jax
from steptally.adapters.lightning import Tally
from steptally.adapters.torch.timing import profilers
from steptally.capture import Capture
from support.flax_training import batches, make_state, train
from support.flops import Task, fit, noise
from support.readers import record_rows
from support.training import same_weights


def run(tally=None, steps=8):
    def forward(task, x):
        with tally.phase("encode {x}") if tally else contextlib.nullcontext():
            return task.stem(x)

    torch.manual_seed(0)
    task = Task(forward, stem=nn.Linear(4, 4))
    return fit(task, [noise(2, 4)] * steps, *[tally] if tally else [])


def names_in(trace):
    return Counter(event.get("name") for event in json.loads(trace)["traceEvents"])


def profiled_steps():
    return [row["step"] for row in record_rows("run", "step") if "profile" in row["flags"]]


def ask_for(capture, monkeypatch):
    for name, value in capture.environment().items():
        monkeypatch.setenv(name, value)


def test_a_torch_trace_holds_the_window_with_our_phases_and_changes_nothing():
    profiled = run(tally := Tally(profile=(2, 5), out="run"))
    names = names_in(Path("run/profile/rank0.trace.json").read_text())
    ranges = ("step", "data", "transfer", "forward", "backward", "optimizer", "encode {x}")
    assert [names[name] for name in (*ranges, "aten::addmm")] == [3] * 8
    assert profiled_steps() == [3, 4, 5] and same_weights(profiled, run())
    assert [row["name"] for row in record_rows("run", "span") if row["pause"]] == ["profile"] * 2
    assert any("rank0.trace.json" in note for note in tally.summary()["notes"])


def test_a_jax_trace_holds_the_window_with_our_phases():
    tally = for_jax.Tally(state := make_state(), steps=7, profile=[2, 5], out="run")
    train(tally, state, batches())
    (trace,) = Path("run/profile").rglob("*.trace.json.gz")
    names = names_in(gzip.decompress(trace.read_bytes()))
    assert [names[name] for name in ("step", "data", "compute")] == [3] * 3
    assert profiled_steps() == [3, 4, 5] and "mfu" in tally.summary()


@pytest.mark.parametrize(
    ("window", "note"), [((2, 20), "cut short"), ((10, 13), "steps 11 to 13 did not run")]
)
def test_a_run_that_ends_too_soon_says_so_and_leaves_no_profiler_running(window, note):
    run(tally := Tally(profile=window, out="run"), steps=4)
    assert any(note in text for text in tally.summary()["notes"])
    assert not torch.autograd._profiler_enabled() and not Path("run/profile/rank0.done").exists()


def test_the_scripts_own_profiler_is_left_alone():
    with (
        pytest.warns(TallyWarning, match="another torch profiler"),
        torch.profiler.profile() as own,
    ):
        run(Tally(profile=(2, 4)))
    assert Counter(event.name for event in own.events())["aten::addmm"] >= 8


def test_a_commands_request_gives_a_trace_and_then_the_sign_that_it_is_whole(monkeypatch):
    ask_for(Capture(1, 3, "framework", "asked"), monkeypatch)
    run(Tally())
    trace, done = Path("asked/rank0.trace.json"), Path("asked/rank0.done")
    assert names_in(trace.read_text())["step"] == 2
    assert trace.stat().st_mtime_ns <= done.stat().st_mtime_ns


def test_under_nsight_the_window_is_bracketed_and_its_ranges_are_balanced(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: calls.append("wait"))
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append("stop"))
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: calls.append(")"))
    on_gpu = profilers.NsightProfiler(torch.device("cuda"))
    monkeypatch.setattr(profilers, "NsightProfiler", lambda _: on_gpu)
    ask_for(Capture(2, 3, "nsight", "asked"), monkeypatch)
    run(Tally())
    step = "step data ) transfer ) optimizer forward encode {x} ) ) backward ) ) )"
    assert " ".join(calls) == f"wait start {step} wait stop"
    assert Path("asked/rank0.done").exists()


def test_nsight_without_a_gpu_gets_one_warning_and_training_goes_on(monkeypatch):
    ask_for(Capture(2, 3, "nsight", "asked"), monkeypatch)
    with pytest.warns(TallyWarning, match="this run is on cpu"):
        run(tally := Tally())
    assert tally.summary()["steps"] == 8 and not Path("asked/rank0.done").exists()
