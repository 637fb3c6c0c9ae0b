import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from pytest import warns
from torch import nn

from steptally import TallyWarning
from steptally.adapters.lightning import ParamCounter, Tally
from support.readers import Logged
from support.training import Manual, Net, changed_weights, loader, snapshot, trainer

BODY, HEAD = 4 * 8 + 8, 8 + 1


def test_each_optimizer_has_its_groups():
    model, counter = Manual(), ParamCounter()
    before = snapshot(model)
    trainer(counter, max_epochs=1).fit(model, loader(4))
    assert changed_weights(before, model) == BODY + HEAD
    assert counter.summary() == {
        "steps": 2,
        "total_weights": BODY + HEAD,
        "frozen_weights": 0,
        "weights/body": BODY,
        "weights/head": HEAD,
        "notes": [],
    }


def test_halves_that_take_turns_being_frozen_are_both_trainable():
    class Gan(Manual):
        def training_step(self, batch, batch_idx):
            for part, optimizer in zip((self.body, self.head), self.optimizers(), strict=True):
                self.requires_grad_(False)
                part.requires_grad_(True)
                self.manual_backward(self.loss(batch))
                optimizer.step()

    model, counter = Gan(), ParamCounter()
    before = snapshot(model)
    trainer(counter, max_epochs=1).fit(model, loader(4))
    assert counter.summary()["total_weights"] == changed_weights(before, model) == BODY + HEAD


def test_a_lazy_module_is_counted_after_the_first_step(capsys):
    model, tally = Net(), Tally(steps=2)
    model.body = nn.LazyLinear(8)
    trainer(tally).fit(model, loader())
    assert tally.summary()["total_weights"] == BODY + HEAD
    assert capsys.readouterr().out.count("steptally: parameters") == 1


def test_a_model_built_on_the_meta_device():
    class Deferred(Net):
        def configure_model(self):
            self.to_empty(device="cpu")
            self.body.reset_parameters()
            self.head.reset_parameters()

    with torch.device("meta"):
        model = Deferred()
    tally = Tally(steps=2)
    trainer(tally).fit(model, loader())
    assert tally.summary()["total_weights"] == BODY + HEAD


def test_a_group_added_by_backbone_finetuning(capsys):
    class Tuned(Net):
        backbone = property(lambda self: self.body)

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.1)

    logged = Logged()
    trainer(Tally(epochs=2, loggers=logged, log_every=1), BackboneFinetuning(1)).fit(
        Tuned(), loader(4)
    )
    assert logged.series("total_weights") == {0: HEAD, 1: HEAD, 2: BODY + HEAD, 3: BODY + HEAD}
    assert logged.series("weights/body") == {2: BODY, 3: BODY}
    assert logged.series("learning_rate/body").keys() == {2, 3}
    assert capsys.readouterr().out.count("parameters have changed") == 1


def test_a_layer_thawed_in_the_middle_of_an_epoch():
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.body.requires_grad_(batch_idx >= 3)

    logged, model = Logged(), Thawing()
    model.body.requires_grad_(False)
    trainer(Tally(steps=6, loggers=logged, log_every=2)).fit(model, loader())
    assert logged.series("total_weights") == {1: HEAD, 3: BODY + HEAD, 5: BODY + HEAD}
    assert logged.series("weights/head") == {1: HEAD}


def test_the_model_is_not_walked_in_the_step_loop():
    class Watched(Net):
        walks = 0

        def named_parameters(self, *args, **kwargs):
            self.walks += 1
            return super().named_parameters(*args, **kwargs)

    short, long = Watched(), Watched()
    trainer(Tally(steps=2, log_every=1)).fit(short, loader())
    trainer(Tally(steps=70, log_every=1)).fit(long, loader())
    assert long.walks == short.walks


def test_a_forgotten_module_is_frozen_and_named_once():
    class Forgetful(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.1)

    model, tally = Forgetful(), Tally(epochs=2)
    before = snapshot(model)
    with warns(TallyWarning, match="body.weight, body.bias") as caught:
        trainer(tally).fit(model, loader(4))
    assert sum(w.category is TallyWarning for w in caught) == 1
    assert tally.summary()["total_weights"] == changed_weights(before, model) == HEAD
    assert tally.summary()["frozen_weights"] == BODY
