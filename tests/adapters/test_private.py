"""Each private name that we rely on is still where we look. Other tests check what it does."""

import inspect

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from steptally.adapters.lightning import private
from steptally.adapters.torch import private as torch_private
from support.training import QUIET, loader

ATTRIBUTES = [
    *(f"{path}.{name}" for path, name in private.METHODS.values()),
    "_val_check_time_interval",
    "_logger_connector._callback_metrics",
    "fast_dev_run",
    "log_every_n_steps",
    "reload_dataloaders_every_n_epochs",
    "fit_loop.max_epochs",
    "fit_loop.min_epochs",
    "fit_loop._should_accumulate",
    "fit_loop._restarting",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._combined_loader._mode",
    "fit_loop._combined_loader._load_state_dicts",
    "fit_loop._data_fetcher.fetched",
    "fit_loop._data_fetcher._batch",
    "fit_loop.epoch_progress.total.processed",
    "fit_loop.epoch_progress.current.started",
    "fit_loop.epoch_loop.max_steps",
    "fit_loop.epoch_loop.min_steps",
    "fit_loop.epoch_loop.restarting",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.batch_progress.total.processed",
    "progress_bar_callback._train_progress_bar",
    "checkpoint_callback._every_n_train_steps",
    "checkpoint_callback._train_time_interval",
    "checkpoint_callback._monitor_candidates",
    "checkpoint_callback._should_skip_saving_checkpoint",
    "checkpoint_callback._save_checkpoint",
    "checkpoint_callback._remove_checkpoint",
    "checkpoint_callback._save_topk_checkpoint",
    "checkpoint_callback._save_last_checkpoint",
]


def has(owner, path):
    for name in path.split("."):
        if not hasattr(owner, name):
            return False
        owner = getattr(owner, name)
    return True


@pytest.mark.parametrize(
    "package", [lightning.pytorch, pytorch_lightning], ids=lambda p: p.__name__
)
def test_lightnings_internals_are_in_place(package):
    class Looking(package.LightningModule):
        def training_step(self, dataloader_iter):
            self.missing = [path for path in ATTRIBUTES if not has(self.trainer, path)]

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    model, bar = Looking(), package.callbacks.TQDMProgressBar()
    options = {**QUIET, "enable_progress_bar": True, "max_steps": 1}
    package.Trainer(callbacks=[bar], **options).fit(model, loader())
    assert model.missing == []


def test_torchs_internals_are_in_place():
    from torch.distributed.fsdp import _flat_param

    layer = torch.nn.Linear(1, 1, bias=False)
    assert torch_private.is_flat_shard(_flat_param.FlatParameter(torch.zeros(2)))
    assert "_set_fsdp_flattened" in inspect.getsource(_flat_param)
    _flat_param._set_fsdp_flattened(layer.weight)
    assert torch_private.is_flat_shard(layer.weight)
    assert torch_private.unscales_by_itself(torch.optim.Adam(layer.parameters(), fused=True))
    assert not torch_private.unscales_by_itself(torch.optim.Adam(layer.parameters()))
    ((path, _),) = torch.compile(layer).named_parameters()
    assert torch_private.without_compile_wrappers(path) == "weight"
