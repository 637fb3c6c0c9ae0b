import copy
import pickle
import random
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.tuner import Tuner

from steptally import TallyWarning
from steptally.adapters.lightning import Tally
from support.readers import Logged, record_rows
from support.training import Manual, Net, Validating, loader, same_weights, trainer

pytestmark = pytest.mark.slow


def random_state():
    return random.getstate(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("model_class", [Validating, Manual])
@pytest.mark.parametrize("budget", [{}, {"epochs": 2}])
def test_weights_and_random_state_are_bit_identical(model_class, budget):
    results = []
    for callbacks in ([], [Tally(**budget, gradient_norm=True, log_every=1)]):
        random.seed(0)
        model = model_class()
        trainer(*callbacks, max_epochs=2).fit(model, loader(20, shuffle=True), loader(2))
        results.append((model, random_state()))
    assert same_weights(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("model_class", [Net, Manual])
def test_a_compiled_module_keeps_its_graphs_and_weights(model_class):
    results = []
    for callbacks in ([], [Tally()]):
        torch.compiler.reset()
        graphs = []

        class Model(model_class):
            tallies = callbacks

            def loss(self, batch):
                hidden = self.body(batch[1])
                for tally in self.tallies:
                    with tally.phase("nothing"):
                        pass
                return self.head(hidden).square().mean()

        model = Model()
        compiled = torch.compile(
            model, backend=lambda g, _, seen=graphs: seen.append(g) or g.forward
        )
        trainer(*callbacks, max_epochs=1).fit(compiled, loader(8))
        results.append((model, len(graphs)))
    assert same_weights(results[0][0], results[1][0])
    assert results[0][1] == results[1][1] > 0


def test_a_measuring_resume_changes_nothing_either():
    first = trainer(max_steps=7)
    first.fit(Net(), loader(10))
    first.save_checkpoint("end.ckpt")
    plain, measured = None, None
    for callbacks in ([], [Tally()]):
        plain, measured = measured, Net()
        trainer(*callbacks, max_steps=14).fit(
            measured, loader(10, shuffle=True), ckpt_path="end.ckpt"
        )
    assert plain.seen == measured.seen
    assert same_weights(plain, measured)


def settings(fitter):
    loop = fitter.fit_loop
    owners = fitter, fitter.strategy, loop, loop.epoch_loop, loop.epoch_loop.val_loop
    shadowed = [
        {name for name in vars(owner) if callable(getattr(type(owner), name, 0))}
        for owner in owners
    ]
    return (
        shadowed,
        fitter.max_steps,
        fitter.max_epochs,
        fitter.min_epochs,
        fitter.check_val_every_n_epoch,
    )


@pytest.mark.parametrize("error", [None, RuntimeError("mine"), KeyboardInterrupt()], ids=repr)
def test_the_trainer_is_left_as_found_and_the_record_whole(error, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning ignores SIGINT after Ctrl-C

    class Failing(Validating):
        def on_train_batch_start(self, batch, batch_idx):
            if error and batch_idx == 3:
                raise error

    tally = Tally(steps=5, out="record")
    fitter = trainer(tally, max_epochs=7, min_epochs=2, check_val_every_n_epoch=3)
    before = settings(fitter)
    if error is None:
        fitter.fit(Failing(), loader(), loader(2))
    else:
        with pytest.raises((RuntimeError, SystemExit)) as raised:
            fitter.fit(Failing(), loader(), loader(2))
        assert error in (raised.value, raised.value.__context__)
    assert settings(fitter) == before
    assert len(record_rows("record", "step")) == tally.summary()["steps"] == (3 if error else 5)
    assert record_rows("record")[-1]["completed"] is (error is None)


def full_disk(monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    real_open = Path.open

    def open_record_on_a_full_disk(path, *args, **kwargs):
        if path.suffix == ".jsonl":
            return real_open(Path("/dev/full"), "wb", 0)
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_record_on_a_full_disk)
    return {}


def file_in_the_way(monkeypatch):
    Path("taken").touch()
    return {"out": "taken/record"}


@pytest.mark.parametrize(
    ("fault", "message", "absent"),
    [
        (full_disk, "the run record", set()),
        (file_in_the_way, "the run record", set()),
        (lambda _: {"loggers": [lambda metrics, step: 1 / 0]}, "logger 1", set()),
        (lambda _: {"batch_size_fn": lambda batch: "two"}, "counting samples", {"samples"}),
    ],
)
def test_a_fault_gets_one_warning_and_the_rest_goes_on(fault, message, absent, monkeypatch):
    options, model, logged = fault(monkeypatch), Net(), Logged()
    options["loggers"] = [*options.get("loggers", []), logged]
    tally = Tally(steps=6, log_every=2, **options)
    with pytest.warns(TallyWarning, match=message) as caught:
        trainer(tally).fit(model, loader())
    assert sum(w.category is TallyWarning for w in caught) == 1
    assert model.updates == 6
    assert len(logged.series("step_time")) == 3
    assert {"samples", "step_time", "total_weights"} - tally.summary().keys() == absent
    assert message in tally.summary()["notes"][0]


@pytest.mark.parametrize("method", ["plan", "enter_epoch", "count"])
def test_a_fault_in_counting_steps_does_not_stop_a_measured_run(method, monkeypatch):
    monkeypatch.delattr(f"steptally.callbacks.budget.step_counter.StepCounter.{method}")
    model, tally = Net(), Tally()
    with pytest.warns(TallyWarning, match="following the run") as caught:
        trainer(tally, max_epochs=2, accumulate_grad_batches=3).fit(model, loader(6))
    assert sum(w.category is TallyWarning for w in caught) == 1
    assert model.updates == 2
    assert tally.summary().keys() == {"notes"}
    with pytest.raises(AttributeError, match=method):  # a budget must not lapse in silence
        trainer(Tally(steps=2), accumulate_grad_batches=3).fit(Net(), loader(6))


def test_a_sampler_that_shuffles_to_find_its_length_sees_the_same_calls():
    class Buckets:
        def __iter__(self):
            return iter(torch.randperm(8).view(4, 2).tolist())

        def __len__(self):
            return sum(1 for _ in self)

    seen = []
    for callbacks in ([], [Tally()], [Tally(epochs=2)]):
        model = Net()
        trainer(*callbacks, max_epochs=2).fit(model, loader(8, 1, batch_sampler=Buckets()))
        seen.append(model.seen)
    assert seen[0] == seen[1] == seen[2]


def test_steptally_0_measures_nothing_and_keeps_the_budget(monkeypatch, capsys):
    monkeypatch.setenv("STEPTALLY", "0")
    model, logged = Net(), Logged()
    tally = Tally(epochs=1.2, loggers=logged)
    trainer(tally).fit(model, loader(20))
    assert model.updates == 12
    assert tally.summary() == {"steps": 12, "notes": ["nothing is measured, because STEPTALLY=0."]}
    assert (logged.calls, list(Path().iterdir()), capsys.readouterr().out) == ([], [], "")


def test_one_tally_serves_one_trainer_after_another():
    tally = Tally(epochs=1.2)
    for n in (20, 10):
        model = Net()
        trainer(tally).fit(model, loader(n))
        assert model.updates == tally.summary()["steps"] == 0.6 * n


def test_a_second_fit_of_one_trainer_goes_on_counting():
    model, tally = Net(), Tally()
    fitter = trainer(tally, max_epochs=1)
    fitter.fit(model, loader(10))
    fitter.fit_loop.max_epochs = 3
    fitter.fit(model, loader(10))
    assert (tally.summary()["steps"], tally.summary()["samples"]) == (15, 30)


def test_validation_alone_leaves_the_summary_alone():
    model, tally = Validating(), Tally(steps=3)
    fitter = trainer(tally)
    fitter.validate(model, loader(2), verbose=False)
    assert tally.summary()["steps"] == 0
    fitter.fit(model, loader())
    summary = tally.summary()
    fitter.validate(model, loader(2), verbose=False)
    assert tally.summary() == summary


def test_fast_dev_run_overrides_the_budget_and_writes_nothing():
    model = Net()
    trainer(Tally(epochs=3), fast_dev_run=2).fit(model, loader())
    assert (model.updates, list(Path().iterdir())) == (2, [])


@pytest.mark.parametrize("tune", ["lr_find", "scale_batch_size"])
def test_the_tuners_trials_are_outside_the_budget(tune):
    class Tunable(Net):
        lr, batch_size = 0.01, 2

        def train_dataloader(self):
            return loader(40, self.batch_size)

    model, tally = Tunable(), Tally(epochs=2)
    fitter = trainer(tally)
    if tune == "lr_find":
        Tuner(fitter).lr_find(model, num_training=55, max_lr=0.01, early_stop_threshold=None)
        assert model.updates == 55
    else:
        Tuner(fitter).scale_batch_size(model, max_trials=2)
    model.seen.clear()
    fitter.fit(model)
    assert sum(map(len, model.seen)) == tally.summary()["samples"] == 80


class PickleTheTrainer(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        self.size = len(pickle.dumps(trainer))


def test_the_trainer_can_be_pickled_in_the_middle_of_a_fit():
    """A spawned DataLoader worker is sent it, if its collate_fn is a DataModule's method."""
    pickler, tally = PickleTheTrainer(), Tally(steps=2)
    trainer(tally, pickler).fit(Net(), loader(8))
    assert pickler.size > 0
    assert copy.deepcopy(tally).summary() == pickle.loads(pickle.dumps(tally)).summary()


class CopyTheBar(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.bar = pickle.loads(pickle.dumps(trainer.progress_bar_callback))


def test_the_progress_bar_pickles_as_its_own_class():
    copier = CopyTheBar()
    trainer(Tally(steps=1), copier, TQDMProgressBar(), enable_progress_bar=True).fit(
        Net(), loader()
    )
    assert type(copier.bar) is TQDMProgressBar
