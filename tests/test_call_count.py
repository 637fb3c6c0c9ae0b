"""Unlike time, the number of our Python calls in a step does not depend on the machine."""

import types

import pytest
import torch

from support import ROOT


@pytest.mark.parametrize(
    "loop",
    [pytest.param("in_lightning", marks=pytest.mark.slow), "in_torch", "in_jax"],
)
def test_a_step_makes_at_most_50_calls_with_its_deferred_work(loop, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from overhead_runs.cases import count_calls

    # With the clock stopped, steps are held as in any quick loop, however busy the machine is.
    stopped = types.SimpleNamespace(monotonic=float, time=float)
    monkeypatch.setattr("steptally.callbacks.recorder.time", stopped)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("logging.disable", lambda _: None)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    calls = count_calls(loop, 400)
    for each_step in ("end_step", "row"):  # the count sees the hooks, and what they defer
        assert any(name.endswith(f" {each_step}") and n > 0.8 for name, n in calls.items())
    assert sum(calls.values()) <= 50, calls
