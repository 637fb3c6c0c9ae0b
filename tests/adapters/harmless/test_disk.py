"""The operating system refuses our writes, and training does not notice."""

from pathlib import Path

import pytest

from steptally.analysis import load
from support.children import in_a_read_only_folder, in_child, on_a_full_disk
from support.scripts import METRICS, STEPS, in_adapters

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fork_server")]


def assert_unharmed(outcome, bare_weights):
    assert outcome.batches == outcome.summary["steps"] == STEPS
    assert outcome.weights == bare_weights
    assert outcome.summary.keys() >= METRICS
    assert outcome.logged == [10, 20, 30]
    assert outcome.threads == []


@in_adapters()
def test_a_disk_that_is_full_from_the_start(kind, bare_weights):
    outcome = in_child(on_a_full_disk, kind, 0, {"out": "run"})
    assert_unharmed(outcome, bare_weights)
    (warning,) = outcome.warnings
    assert "the run record failed" in warning and "File too large" in warning


@in_adapters()
def test_a_disk_that_fills_in_the_middle_of_a_line_leaves_a_record_that_opens(kind, bare_weights):
    outcome = in_child(on_a_full_disk, kind, 7, {"out": "run"})
    assert_unharmed(outcome, bare_weights)
    (warning,) = outcome.warnings
    assert "the run record failed" in warning and "File too large" in warning
    assert not Path("run/rank0-attempt1.jsonl").read_text().endswith("\n")
    steps = [row.step for row in load("run").steps[0]]
    assert steps == list(range(1, len(steps) + 1)) and 0 < len(steps) <= 7


@in_adapters("torch")
@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
@pytest.mark.parametrize("batches", [0, 7])
def test_a_loggers_file_on_a_full_disk(kind, logger, batches, bare_weights):
    outcome = in_child(on_a_full_disk, kind, batches, {"out": False, "loggers": [logger]})
    assert_unharmed(outcome, bare_weights)
    (warning,) = outcome.warnings
    assert "logger 1" in warning and "File too large" in warning


@in_adapters()
def test_a_read_only_folder(kind, bare_weights, tmp_path):
    try:
        outcome = in_child(in_a_read_only_folder, kind)
    finally:
        tmp_path.chmod(0o700)
    assert_unharmed(outcome, bare_weights)
    (warning,) = outcome.warnings
    assert "the run record failed" in warning and "PermissionError" in warning
