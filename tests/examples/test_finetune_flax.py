import re

import finetune_flax
import jax
import pytest
from flax import serialization
from PIL import Image

from support.flax_training import changed_weights
from support.readers import csv_scalars, tensorboard_scalars

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("flags", [[], ["--train-text-encoder"]], ids=str)
def test_it_learns_and_total_weights_is_what_changed(flags, tmp_path, capsys):
    summary = finetune_flax.main(["--epochs", "1.2", "--out", "out", *flags]).summary()
    before = finetune_flax.initial_params(
        finetune_flax.take(finetune_flax.load_data()[0], slice(1))
    )
    after = serialization.msgpack_restore((tmp_path / "out/params.msgpack").read_bytes())
    changed = {name: changed_weights(before[name], after[name]) for name in before}
    assert bool(changed["text_encoder"]) == bool(flags)
    assert {name: summary.get(f"weights/{name}", 0) for name in changed} == changed
    total = sum(leaf.size for leaf in jax.tree.leaves(before))
    assert summary["total_weights"] == sum(changed.values()) == total - summary["frozen_weights"]

    assert (summary["steps"], summary["epoch"]) == (60, 1.2)
    for scalars in (csv_scalars("out"), tensorboard_scalars("out")):
        assert scalars["tally/samples"] == {59: 60 * 32}
    first, last = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert last < 0.7 * first
    assert Image.open("out/samples.png").size == (800, 240)
