"""Small real models, loaders and Trainers."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def dataset(n):
    """Each sample is (its index, four features)."""
    features = torch.randn(n, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(torch.arange(n), features)


def loader(n=100, batch_size=2, **options):
    return DataLoader(dataset(n), batch_size, **options)


class Stream(IterableDataset):
    """No length; endless if n is None."""

    def __init__(self, n=None):
        self.n = n

    def __iter__(self):
        index = 0
        while index != self.n:
            yield index, torch.ones(4)
            index += 1


class Net(lightning.LightningModule):
    """Counts for itself what really happened."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)
        self.seen, self.losses, self.updates, self.validated_at = [], [], 0, []

    def loss(self, batch):
        indices, x = batch
        self.seen.append(indices.tolist())
        loss = self.head(nn.functional.dropout(self.body(x), 0.1)).square().mean()
        self.losses.append(loss.item())
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.updates += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)


class Validating(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1 / (1 + self.updates))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validated_at.append(self.updates)


class Scheduled(Net):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.estimate)
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


class Manual(Validating):
    """Two optimizers, stepped every `accumulate` batches and at the end of an epoch."""

    def __init__(self, accumulate=1):
        super().__init__()
        self.automatic_optimization = False
        self.accumulate = accumulate

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.manual_backward(loss)
        if (batch_idx + 1) % self.accumulate == 0 or self.trainer.is_last_batch:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.updates += 1
        return loss

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.body, self.head)]


QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, **options):
    saves = any(isinstance(c, lightning.pytorch.callbacks.Checkpoint) for c in callbacks)
    defaults = {**QUIET, "enable_checkpointing": saves}
    return lightning.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def snapshot(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def changed_weights(before, model):
    return sum(p.numel() for n, p in model.named_parameters() if not torch.equal(p, before[n]))


def same_weights(a, b):
    return all(torch.equal(p, q) for p, q in zip(a.parameters(), b.parameters(), strict=True))
