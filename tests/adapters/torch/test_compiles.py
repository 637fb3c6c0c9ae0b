"""Which compilations of `torch.compile` are recompilations, and why they happened."""

import time

import pytest
import torch

from steptally import TallyWarning
from steptally.adapters import lightning as lightning_adapter
from steptally.adapters.torch import Tally
from support.readers import record_rows
from support.training import Validating, loader, trainer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def slow_backend(graph, inputs):
    time.sleep(0.1)
    return graph.forward


def compiled(function):
    return torch.compile(function, backend=slow_backend, dynamic=False)


def train(sizes, beside=lambda tally, loss_of: None):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())

    @compiled
    def loss_of(x):
        return model(x).square().mean()

    with Tally(model, optimizer, out="run", verbose=False) as tally:
        for batch in tally.batches([torch.ones(size, 4) for size in sizes]):
            loss_of(batch).backward()
            optimizer.step()
            beside(tally, loss_of)
    return tally.summary(), record_rows("run", "compile")


def test_a_new_shape_is_a_recompilation_with_torchs_own_reason():
    summary, rows = train([2, 2, 3, 2, 3, 5])
    assert [(row["step"], row["function"]) for row in rows] == [(n, "loss_of") for n in (1, 3, 6)]
    assert "cause" not in rows[0] and summary["recompilations"] == 2
    assert rows[1]["cause"].startswith("tensor 'x' size mismatch at index 0. expected 2, actual 3")
    steps = record_rows("run", "step")
    assert all(0.1 < row["time"] < steps[row["step"] - 1]["time"] for row in rows)


def test_evaluation_and_a_new_function_are_not_recompilations():
    other = compiled(lambda x: x.sin())

    def beside(tally, loss_of):
        with torch.no_grad():
            if tally.step == 2:
                other(torch.ones(2))
                loss_of(torch.ones(2, 4))
            if tally.step == 3:
                with tally.pause("eval"):
                    loss_of(torch.ones(7, 4))

    _, rows = train([2, 2, 2, 3], beside)
    assert [(row["step"], "cause" in row) for row in rows] == [(1, False), (2, False), (4, True)]
    assert "size mismatch" in rows[-1]["cause"] and rows[1]["time"] > 0.2


def test_in_lightning_only_the_short_last_batch_recompiles():
    model = Validating()
    model.body.forward = compiled(model.body.forward)
    model.validation_step = lambda batch, batch_idx: model.body(batch[1])
    tally = lightning_adapter.Tally(out="run")
    trainer(tally, max_epochs=2).fit(model, loader(10, 4), loader(5, 3))
    rows = record_rows("run", "compile")
    assert [(row["step"], "cause" in row) for row in rows] == [(1, False), (3, True)]
    assert "expected 4, actual 2" in rows[1]["cause"] and tally.summary()["recompilations"] == 1


def test_if_torchs_internals_move_the_step_is_still_flagged(monkeypatch):
    monkeypatch.setattr("steptally.adapters.torch.private._compiled_frame", None)
    with pytest.warns(TallyWarning, match="explaining compilations failed"):
        _, rows = train([2, 2, 3])
    assert rows == [] and "compile" in record_rows("run", "step")[2]["flags"]
