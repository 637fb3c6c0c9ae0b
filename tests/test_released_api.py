"""What release 0.1.0 offered is still there. New names and new optional arguments may be added."""

import importlib
import inspect
import json
import pickle
import pkgutil
import re
from importlib.metadata import entry_points

import pytest

from steptally.analysis import report
from support import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/released_api.json").read_text())
Parameter = inspect.Parameter


def arguments(function):
    """Each argument as the source spells it, with `*` before one that must be named."""
    marks = {Parameter.KEYWORD_ONLY: "*", Parameter.POSITIONAL_ONLY: "/"}
    return [
        marks.get(x.kind, "") + str(x.replace(annotation=x.empty)).replace("*", "...", 1)
        for x in inspect.signature(function).parameters.values()
        if x.name != "self"
    ]


def resolve(name):
    module, _, attribute = name.partition(":")
    if module.startswith("steptally.adapters."):
        pytest.importorskip(module.split(".")[2])
    return pkgutil.resolve_name(name) if attribute else importlib.import_module(module)


@pytest.mark.parametrize("module", RELEASED["names"])
def test_a_module_has_its_names(module):
    found = resolve(module)
    assert set(RELEASED["names"][module].split()) <= set(found.__all__)
    assert [name for name in found.__all__ if not hasattr(found, name)] == []


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_a_function_takes_its_arguments(name):
    released, now = RELEASED["arguments"][name].split(), arguments(resolve(name))
    by_position = [x for x in released if not x.startswith("*")]
    assert now[: len(by_position)] == by_position
    assert set(released) <= set(now)
    assert [x for x in now if x not in released and "=" not in x and "..." not in x] == []


@pytest.mark.parametrize("name", RELEASED["members"])
def test_a_class_has_its_members(name):
    kind = resolve(name)
    members = {*dir(kind), *getattr(kind, "__annotations__", ())}
    assert set(RELEASED["members"][name].split()) <= members


def test_the_results_of_an_analysis_have_their_attributes():
    from steptally.analysis import compare, load

    folder = ROOT / "tests/fixtures/version1/lightning"
    run = load(folder)
    for result, members in (
        (run, "phases user_phases pauses timers nesting ranks steps notes"),
        (run.steps[0][0], RELEASED["record"]["step"]),
        (compare(folder, folder), "time unit changes setup notes"),
    ):
        assert [name for name in members.split() if not hasattr(result, name)] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_has_its_flags(command, capsys):
    (script,) = entry_points(group="console_scripts", name="steptally")
    with pytest.raises(SystemExit, match="0"):
        script.load()([*command.split()[1:], "--help"])
    words = re.findall(r"[-\w]+", capsys.readouterr().out)
    assert set(RELEASED["flags"][command].split()) <= set(words)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_finds_the_callback_by_its_entry_point(package):
    (point,) = entry_points(group=f"{package}.callbacks_factory", name="steptally")
    # An installed copy names this place until it is installed again.
    assert point.value == "steptally.adapters.autostart:lightning_callbacks"
    assert point.load()() == []


def test_the_metrics_keep_their_names():
    from steptally import names

    assert set(RELEASED["metrics"].split()) <= {x for x in vars(names).values() if type(x) is str}


@pytest.mark.parametrize("kind", RELEASED["record"])
def test_a_row_of_the_record_keeps_its_keys(kind):
    from steptally.record import KINDS

    (row,) = (row for row, its_kind in KINDS.items() if its_kind == kind)
    assert set(RELEASED["record"][kind].split()) <= set(inspect.signature(row).parameters)


@pytest.mark.parametrize(
    ("part", "metric"),
    [
        ("weights", "total_weights"),
        ("time", "step_time"),
        ("throughput", "samples"),
        ("progress", "epoch"),
        ("training", "loss"),
        ("flops", "flops_per_step"),
    ],
)
def test_a_stored_part_selects_its_metrics(part, metric, tmp_path):
    stored = (ROOT / "tests/fixtures/version1/jax/rank0-attempt1.jsonl").read_text()
    for parts, is_measured in (([part], True), ([], False)):
        start = f'"kind":"start","parts":{json.dumps(parts)},'
        (tmp_path / "rank0-attempt1.jsonl").write_text(stored.replace('"kind":"start",', start))
        assert (metric in report(tmp_path).summary()) is is_measured


def test_a_lightning_checkpoint_has_our_state_under_its_key():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint

    from steptally.adapters.lightning import EpochBudget
    from support.training import Net, loader, trainer

    budget = EpochBudget(steps=2, out=False, verbose=False)
    trainer(budget, ModelCheckpoint(".", "saved")).fit(Net(), loader())
    state = torch.load("saved.ckpt")["steptally"]
    assert (state["version"], state["position"]["steps"]) == (1, 2)


def test_a_model_that_was_pickled_with_its_tally_still_loads():
    tally = pickle.loads(b"csteptally.adapters.tally\n_Detached\n(tR.")
    with tally.phase("augment"), tally.pause("save"):
        assert tally.timer("epoch").elapsed() == 0
