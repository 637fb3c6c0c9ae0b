"""A run resumes from the state that an earlier release put in a checkpoint.

The frameworks' own parts of the checkpoint are made afresh, since their formats are not ours.
"""

import json
import pickle
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from steptally import EpochSampler
from steptally.adapters import lightning, transformers
from steptally.adapters.torch import Tally
from support import ROOT, hugging_face, loops, training
from support.readers import record_rows

STATES = json.loads((ROOT / "tests/fixtures/version1/states.json").read_text())


def data():
    return training.loader(12, 2, sampler=EpochSampler(12))


def assert_went_on(tally, state):
    (header,) = record_rows("run", "header")
    assert (header["run"], header["attempt"]) == (state["run"], 2)
    assert [row["step"] for row in record_rows("run", "step")] == list(range(9, 16))
    assert (tally.summary()["steps"], tally.summary()["samples"]) == (15, 30)


def test_a_torch_loop():
    whole = loops.run(data(), steps=15)[2]
    model, optimizer = loops.plain()
    with Tally(model, optimizer, steps=15, out="run") as tally:
        tally.load_state_dict(STATES["torch"])
        loops.train(tally, model, optimizer, tally.batches(data()))
    assert_went_on(tally, STATES["torch"])
    assert model.seen == whole.seen[8:]


def test_lightning():
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=8, save_top_k=-1)
    whole, resumed = training.Net(), training.Net()
    training.trainer(lightning.Tally(steps=15, out=False), saving).fit(whole, data())
    torch.save({**torch.load("step=8.ckpt"), "steptally": STATES["lightning"]}, "old.ckpt")
    tally = lightning.Tally(steps=15, out="run")
    training.trainer(tally).fit(resumed, data(), ckpt_path="old.ckpt")
    assert_went_on(tally, STATES["lightning"])
    assert resumed.seen == whole.seen[8:]


def test_the_hugging_face_trainer():
    options = {"data": hugging_face.texts(12), "save_strategy": "steps", "save_steps": 8}
    hugging_face.trainer(transformers.Tally(steps=15, out=False), **options).train()
    file = Path("out/checkpoint-8/trainer_state.json")
    stored = json.loads(file.read_text())
    stored["stateful_callbacks"]["steptally"] = STATES["transformers"]
    file.write_text(json.dumps(stored))
    tally = transformers.Tally(steps=15, out="run")
    hugging_face.trainer(tally, **options).train(str(file.parent))
    assert_went_on(tally, STATES["transformers"])
    assert tally.summary()["tokens"] == 30 * hugging_face.LENGTH


def test_pickled_callbacks_keep_their_options_and_results_and_run_again():
    stored = pickle.loads((ROOT / "tests/fixtures/version1/callbacks.pickle").read_bytes())
    for callbacks in (stored["tally"], stored["four"]):
        assert callbacks[0].summary()["samples"] == 6
        assert callbacks[0].timer("epoch").elapsed() > 0
        training.trainer(*callbacks).fit(model := training.Net(), data())
        assert model.updates == 3 and callbacks[0].summary()["step_time"] > 0
    tally = stored["transformers"]
    assert tally.summary()["steps"] == 3
    assert hugging_face.trainer(tally).train().global_step == 3
    assert tally.summary()["step_time"] > 0
