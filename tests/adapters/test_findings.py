"""Each finding on a real run with its fault put in, and none on healthy runs.

benchmarks/findings.py has many more runs, on the real clock.
"""

import math
import mmap
import subprocess
import sys
import time

import jax
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch.utils.data import DataLoader, default_collate

from steptally import TallyWarning
from steptally.adapters import jax as jax_adapter
from steptally.adapters import lightning as lightning_adapter
from steptally.adapters import transformers as transformers_adapter
from steptally.adapters.torch import Tally
from steptally.analysis import report
from support import faulty_ranks, flax_training, loops
from support.ranks import launch
from support.readers import record_rows
from support.training import Validating, dataset, loader, trainer

pytestmark = pytest.mark.slow

STEP = 0.1


def kinds(folder="run"):
    return [finding.kind for finding in report(folder).findings]


def only_finding(kind, folder="run"):
    assert kinds(folder) == [kind]
    return report(folder).findings[0]


def first_lines(folder):
    command = [sys.executable, "-m", "steptally.analysis", "report", str(folder)]
    return subprocess.check_output(command, text=True).splitlines()[:2]


def slow_loader(sleep, seconds, batches=20):
    return DataLoader(
        dataset(2 * batches), 2, collate_fn=lambda x: sleep(seconds) or default_collate(x)
    )


def fresh_step():
    """JAX keeps what it has compiled for a function, from one test to the next."""
    return jax.jit(lambda state, batch: flax_training.train_step(state, batch))


def loop(data, each_step, model=None, optimizer=None):
    model = model or loops.Plain()
    optimizer = optimizer or loops.sgd(model)
    with Tally(model, optimizer, out="run") as tally:
        for batch in tally.batches(data):
            each_step(tally.step)
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tally.log(loss=loss)


def test_the_reports_first_lines_explain_a_slow_loader(capsys):
    loop(slow_loader(time.sleep, 0.1, 12), lambda step: None)
    head, first = first_lines("run")
    assert head.endswith("1 finding:") and "data loader" in first
    assert first in capsys.readouterr().out.splitlines()  # as training ended


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return launch("support.faulty_ranks", 4, tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("phase", ["data", "forward"])
def test_the_reports_first_lines_explain_a_slow_rank(job, phase):
    assert f"wait for rank 2, slow in {phase}" in first_lines(job.folder / phase)[1]
    finding = only_finding("straggler", job.folder / phase)
    assert finding.rank == faulty_ranks.SLOW_RANK
    assert finding.figures["seconds_per_step"] == approx(faulty_ranks.DELAY, rel=0.3)


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
def test_stalls_are_found_on_several_ranks_with_no_collective_where_they_can_be(job, name):
    rows = record_rows(job.folder / name, "stall")
    found = {row["cause"]: row["weights"] for row in rows}
    assert found == ({} if name == "fsdp1" else {"no_gradient": 4 * 4 + 4, "rounding": 32 * 32})
    assert all(bare == measured > 0 for bare, measured in (rank[name] for rank in job.results))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_shape_that_keeps_changing_is_recompilation(framework):
    sizes = [2, 2, 3, 4, 5, 6]
    if framework == "jax":
        state, data = flax_training.make_state(), [flax_training.batches(1, n)[0] for n in sizes]
        with pytest.warns(TallyWarning, match="compiled again"):
            flax_training.train(jax_adapter.Tally(state, out="run"), state, data, fresh_step())
    else:
        model, body = loops.Plain(), torch.nn.functional.linear
        model.body.forward = torch.compile(
            lambda x: body(x, model.body.weight, model.body.bias), backend="eager", dynamic=False
        )
        loop([dataset(n)[:] for n in sizes], lambda step: None, model)
    finding = only_finding("recompilation")
    assert finding.figures["steps"] == 4 and "Step 3" in finding.evidence


def test_steps_that_get_longer_are_a_slowdown(virtual_time):
    loop(loader(), lambda step: virtual_time.sleep(STEP * (1 + step / 20)))
    assert only_finding("slowdown").figures["phase"] == "forward"


@pytest.mark.skipif(sys.platform != "linux", reason="memory in use is read on Linux only")
def test_memory_that_each_step_keeps_is_a_slowdown(virtual_time):
    kept, size = [], 4 * 2**20

    def leak(step):
        virtual_time.sleep(STEP)
        kept.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))  # never from memory freed before
        kept[-1].write(b"x" * size)

    loop(loader(), leak)
    assert only_finding("slowdown").figures["bytes_per_step"] == approx(size, rel=0.1)


@pytest.mark.parametrize(
    ("validating", "saving", "expected"),
    [(0.05, 0.05, []), (1.0, 0.05, ["validation_heavy"]), (0.05, 1.0, ["checkpoint_heavy"])],
)
def test_lightnings_pauses_are_findings_only_when_heavy(virtual_time, validating, saving, expected):
    class Timed(Validating):
        def on_after_backward(self):
            virtual_time.sleep(STEP)

        def on_validation_batch_start(self, *_):
            virtual_time.sleep(validating)

        def on_save_checkpoint(self, checkpoint):
            virtual_time.sleep(saving)

    callbacks = lightning_adapter.Tally(out="run"), ModelCheckpoint(every_n_train_steps=10)
    trainer(*callbacks, max_epochs=4).fit(Timed(), loader(19), loader(2))
    assert kinds() == expected


def test_a_corrupt_batch_is_a_nan_loss_at_its_step(virtual_time):
    data = list(loader(20))
    data[6][1][0, 0] = math.nan
    loop(data, lambda step: virtual_time.sleep(STEP))
    assert only_finding("nan_loss").figures["first_step"] == 7


def test_a_layer_that_no_optimizer_has_is_named(virtual_time):
    model = loops.Plain()
    with pytest.warns(TallyWarning, match="head.weight"):
        loop(loader(20), lambda step: virtual_time.sleep(STEP), model, loops.sgd(model.body))
    assert "head.weight" in only_finding("unoptimized_weights").evidence


@pytest.mark.parametrize(
    ("spare", "dtype", "evidence"),
    [(False, torch.float32, None), (True, torch.float32, "spare"), (False, torch.bfloat16, "bf16")],
)
def test_the_trainer_finds_stalled_weights_only_where_they_are(
    virtual_time, spare, dtype, evidence
):
    class Model(faulty_ranks.Net):
        def forward(self, x):
            virtual_time.sleep(STEP)
            return {"loss": super().forward(x)}

    args = transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=10, learning_rate=1e-5, save_strategy="no"
    )
    model, tally = Model(spare).to(dtype), transformers_adapter.Tally(out="run")
    data = [{"x": x} for x in torch.randn(80, 32)]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[tally]).train()
    if evidence is None:
        assert kinds() == []
    else:
        assert evidence in only_finding("stalled_weights").evidence


def test_growing_batches_and_a_little_loading_are_healthy(virtual_time):
    def data():
        for size in range(1, 41):
            virtual_time.sleep(STEP / 20)
            yield dataset(size)[:]

    loop(data(), lambda step: virtual_time.sleep(STEP * step))
    assert first_lines("run")[0].endswith("No findings.")


def test_a_jax_run_that_recompiles_once_for_a_short_last_batch_is_healthy():
    state, data = flax_training.make_state(), flax_training.batches(size=4, samples=10)
    with pytest.warns(TallyWarning, match="compiled again"):
        flax_training.train(
            jax_adapter.Tally(state, epochs=1, out="run"), state, data, fresh_step()
        )
    assert kinds() == []
