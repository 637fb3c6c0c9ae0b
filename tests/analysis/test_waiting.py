"""Who waited for whom, on records of simulated ranks that meet as real ones do."""

import pytest
from pytest import approx

from steptally.analysis import load
from support.meetings import ENGINES, slow, train
from support.records import write


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("engine", "phase"),
    [
        (engine, phase)
        for engine, (work, _, hidden) in ENGINES.items()
        for phase in work
        if phase not in ("pause", *hidden.values())
    ],
)
def test_the_slow_rank_is_named_with_its_phase_and_the_seconds_at_stake(engine, phase, ranks):
    train(engine, slow(1, phase), ranks)
    late = load("run").waited_for()
    assert (late.rank, late.phase, late.steps) == (1, phase, 39)
    assert late.seconds == approx(4, abs=0.5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("count", "noise"), [(6, 0.5), (12, 0.5), (60, 1.0), (60, 0.01)])
def test_noise_names_nobody(engine, count, noise):
    for seed in range(10):
        train(engine, ranks=2 + seed % 3, count=count, noise=noise, seed=seed, folder=f"{seed}")
        assert load(f"{seed}").waited_for() is None


def test_a_rank_that_stalls_now_and_then_is_named_with_its_mean_cost():
    train("ddp with buffers", slow(0, "other", seconds=20, every=10), count=300)
    late = load("run").waited_for()
    assert (late.rank, late.phase, late.seconds) == (0, "other", approx(2, abs=0.2))


def test_only_the_lead_over_the_next_slowest_is_at_stake():
    first, second = slow(1, "data", 3), slow(2, "forward", 8)
    train("ddp", lambda *at: first(*at) + second(*at), noise=0)
    late = load("run").waited_for()
    assert (late.rank, late.seconds) == (2, approx(5))


@pytest.mark.parametrize(
    ("engine", "delay", "options"),
    [
        pytest.param("ddp", slow(1, "data", 0.1), {"noise": 0}, id="steady but tiny"),
        pytest.param("ddp", slow(1, "data", 500, every=30), {}, id="one stall"),
        pytest.param("ddp", slow(1, "data"), {"count": 4}, id="too few steps"),
        pytest.param("ddp", slow(0, "data"), {"ranks": 1}, id="one rank"),
        pytest.param("fsdp", slow(1, "backward"), {}, id="slow where the others wait"),
        pytest.param("fsdp", slow(0, "pause", 9, 3), {"ranks": 2, "count": 300}, id="in a pause"),
    ],
)
def test_nobody_is_named_on_weak_or_misleading_evidence(engine, delay, options):
    train(engine, delay, **options)
    assert load("run").waited_for() is None


def test_nobody_is_named_while_a_ranks_file_is_missing():
    files = train("ddp", slow(1, "data"))
    files[3].unlink()
    assert load("run").waited_for() is None


def test_a_coordinator_without_steps_and_a_killed_ranks_short_file_do_not_hide_the_slow_rank():
    files = train("ddp", slow(1, "data"), ranks=3)
    write([], rank=3, world_size=4)
    files[0].write_text("".join(files[0].read_text().splitlines(keepends=True)[:22]))
    late = load("run").waited_for()
    assert (late.rank, late.steps) == (1, 19)


def test_a_resumed_run_is_judged_by_the_steps_that_won():
    train("ddp", slow(3, "data", 9))
    train("ddp", slow(1, "data"), ranks=2, began=9000)
    assert load("run").waited_for().rank == 1
