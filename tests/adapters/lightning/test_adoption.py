"""The ways in: either Lightning package, a YAML file, or the environment variable alone."""

import sys
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from pytorch_lightning.cli import LightningCLI as OldLightningCLI

from steptally.adapters.lightning import EpochBudget, Tally
from support.readers import csv_scalars, record_rows
from support.training import QUIET, loader

both_packages = pytest.mark.parametrize(
    "package", [lightning.pytorch, pytorch_lightning], ids=lambda package: package.__name__
)


def model_class(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch[1]).sum()

        def train_dataloader(self):
            return loader(20)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return Model


@both_packages
def test_one_line_in_either_package(package):
    tally = Tally(epochs=1.2)
    trainer = package.Trainer(
        callbacks=tally, accelerator="cpu", logger=package.loggers.CSVLogger(".")
    )
    trainer.fit(model_class(package)())
    assert trainer.global_step == tally.summary()["steps"] == 12
    assert csv_scalars(".")["tally/total_weights"] == {11: 5}
    assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 12


def three_samples(batch):
    return 3


ONE = f"""
    - class_path: steptally.adapters.lightning.Tally
      init_args:
        epochs: 1.2
        out: false
        sync: step
        batch_size_fn: {__name__}.three_samples
        loggers:
          - console
          - class_path: lightning.pytorch.loggers.CSVLogger
            init_args: {{save_dir: logs}}
          - class_path: steptally.loggers.CSV
            init_args: {{path: ours}}
"""
FOUR = f"""
    - steptally.adapters.lightning.ParamCounter
    - steptally.adapters.lightning.StepTimer
    - class_path: steptally.adapters.lightning.ThroughputMeter
      init_args: {{batch_size_fn: {__name__}.three_samples}}
    - class_path: steptally.adapters.lightning.EpochBudget
      init_args: {{steps: 12, out: record}}
"""


@both_packages
@pytest.mark.parametrize("callbacks", [ONE, FOUR], ids=["one", "four"])
def test_a_lightning_cli_file(package, callbacks, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("run.yaml").write_text(f"trainer:\n  callbacks:{callbacks}")
    cli_class = LightningCLI if package is lightning.pytorch else OldLightningCLI
    cli = cli_class(model_class(package), args=["fit", "-c", "run.yaml"], trainer_defaults=QUIET)
    summary = cli.trainer.callbacks[0].summary()
    assert (cli.trainer.global_step, summary["total_weights"], summary["samples"]) == (12, 5, 36)
    if callbacks is ONE:
        assert csv_scalars("logs")["tally/samples"] == {11: 36}
        assert csv_scalars("ours")["tally/samples"] == {11: 36}
        assert record_rows(".") == []
    else:
        assert len(record_rows("record", "step")) == 12


@both_packages
@pytest.mark.parametrize(("value", "records"), [("1", 1), ("0", 0), ("", 0), (None, 0)])
def test_the_variable_alone_measures_a_script(package, value, records, monkeypatch):
    if value is not None:
        monkeypatch.setenv("STEPTALLY", value)
    trainer = package.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    assert len(trainer.callbacks) == records
    trainer.fit(model_class(package)())
    assert len(record_rows(".", "step")) == 10 * records


@pytest.mark.parametrize("make", [Tally, EpochBudget])
@pytest.mark.parametrize("from_the_module", [False, True])
def test_the_variable_joins_the_scripts_own_callback(make, from_the_module, monkeypatch):
    monkeypatch.setenv("STEPTALLY", "1")
    own, model = make(epochs=1.2), model_class(lightning)()
    if from_the_module:
        model.configure_callbacks = lambda: [own]
    trainer = lightning.Trainer(callbacks=[] if from_the_module else [own], **QUIET)
    trainer.fit(model)
    assert sum(isinstance(callback, Tally) for callback in trainer.callbacks) == 1
    assert len(record_rows(".", "step")) == 12
    assert own.summary()["total_weights"] == 5
