import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from steptally import ConfigError, EpochSampler
from steptally.adapters.lightning import EpochBudget, Tally
from support.readers import record_rows
from support.training import Manual, Net, Scheduled, loader, trainer

QUIET = {"out": False, "verbose": False}


def fit(model, data, *callbacks, ckpt_path=None, trainer_options=None, **budget):
    """Returns each round's number, and the updates made by its end."""
    ends = []

    def hook(trainer, module, number):
        ends.append((number, module.updates))

    ours = EpochBudget(**budget, on_round_end=hook, **QUIET)
    trainer(ours, *callbacks, **trainer_options or {}).fit(model, data, ckpt_path=ckpt_path)
    return ends


def sampled(n):
    return loader(n, sampler=EpochSampler(n))


def test_five_rounds_of_a_fifth_of_an_epoch_see_every_sample_exactly_once():
    model = Net()
    ends = fit(model, sampled(14), rounds=5, epochs_per_round=0.2)
    assert ends == [(1, 2), (2, 3), (3, 5), (4, 6), (5, 7)]
    assert sorted(index for batch in model.seen for index in batch) == list(range(14))


def test_rounds_run_across_epochs_with_accumulation_and_the_schedule_knows_their_end():
    model, options = Scheduled(), {"accumulate_grad_batches": 2}
    ends = fit(model, loader(10), trainer_options=options, rounds=4, epochs_per_round=0.7)
    assert ends == [(1, 3), (2, 5), (3, 7), (4, 9)] and model.estimate == 9


def test_a_round_in_steps_counts_turns_of_the_loop_with_two_optimizers():
    assert fit(Manual(), loader(8), rounds=3, steps_per_round=5) == [(1, 5), (2, 10), (3, 15)]


def test_a_resumed_run_ends_only_the_rounds_that_are_left():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(Net(), sampled(8), saver, rounds=3, steps_per_round=5)
    for step, expected in ((5, [(2, 5), (3, 10)]), (7, [(2, 3), (3, 8)])):
        path = f"saved/step={step}.ckpt"
        assert fit(Net(), sampled(8), ckpt_path=path, rounds=3, steps_per_round=5) == expected


def test_the_module_and_other_callbacks_hear_of_it_outside_the_step_time(virtual_time):
    heard = []

    class Averaging(Net):
        def on_round_end(self, number):
            virtual_time.sleep(10)
            heard.append(("module", number))

    class Listener(lightning.Callback):
        def on_round_end(self, trainer, pl_module, number):
            heard.append(("callback", number))

    budget = EpochBudget(rounds=2, steps_per_round=3)
    trainer(Tally(out="run"), budget, Listener()).fit(Averaging(), loader())
    assert heard == [("callback", 1), ("module", 1), ("callback", 2), ("module", 2)]
    assert [row["time"] for row in record_rows("run", "step")] == [0] * 6
    assert [(x["name"], x["time"]) for x in record_rows("run", "span")] == [("round_end", 10)] * 2


def test_an_empty_round_is_an_error_before_training():
    model = Net()
    with pytest.raises(ConfigError, match="a round would be empty"):
        fit(model, loader(6), rounds=5, epochs_per_round=0.2)
    assert model.seen == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 3}, "one of the other two"),
        ({"epochs": 1, "on_round_end": print}, "rounds=None"),
        ({"epochs": 1, "rounds": 3, "steps_per_round": 5}, "one budget"),
        ({"rounds": 3, "steps_per_round": 5, "on_round_end": "average"}, "cannot be called"),
    ],
)
def test_options_that_make_no_rounds_are_an_error(options, message):
    with pytest.raises(ConfigError, match=message):
        EpochBudget(**options)
