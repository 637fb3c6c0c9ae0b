import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from steptally import EpochSampler
from steptally.adapters.lightning import EpochBudget, ParamCounter, StepTimer, Tally
from support.readers import Logged
from support.timed_model import TICK, Texts, TimedModel, own_work
from support.training import trainer


class Module(lightning.LightningModule):
    def __init__(self, time, tally):
        super().__init__()
        self.net, self.time, self.tally = TimedModel(time), time, tally

    def training_step(self, batch, batch_idx):
        own_work(self.tally, self.time, self.global_step + 1)
        return self.net(**batch)["loss"]

    def validation_step(self, batch, batch_idx):
        self.net(**batch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.time.sleep(TICK)
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        self.time.sleep(2 * TICK)

    def on_save_checkpoint(self, checkpoint):
        self.time.sleep(3)

    def configure_optimizers(self):
        optimizer = self.net.optimizer()
        halving = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20, gamma=0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


def loaders(time, size):
    sampler = EpochSampler(size)
    return DataLoader(Texts(time, size), 2, sampler=sampler), DataLoader(Texts(time, 6), 2)


def fit(time, checkpoint=None):
    logged = Logged()
    tally = Tally(epochs=2.3, out="run", loggers=logged, peak_tflops=1e-6, gradient_norm=True)
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=33, save_top_k=-1)
    fitting = trainer(tally, saving, accumulate_grad_batches=2, log_every_n_steps=10)
    fitting.fit(Module(time, tally), *loaders(time, 121), ckpt_path=checkpoint)
    return tally.summary(), logged.calls


def test_a_fit_and_its_resume(virtual_time, assert_golden):
    assert_golden("lightning", fit(virtual_time), fit(virtual_time, "step=66.ckpt"))


def test_separate_callbacks_in_rounds(virtual_time, assert_golden):
    logged = Logged()
    timer = StepTimer(out="run", loggers=logged, log_every=4)
    budget = EpochBudget(rounds=3, steps_per_round=3, on_round_end=lambda *_: virtual_time.sleep(1))
    fitting = trainer(timer, ParamCounter(), budget)
    fitting.fit(Module(virtual_time, timer), *loaders(virtual_time, 10))
    assert_golden("lightning_separate", (timer.summary(), logged.calls))
