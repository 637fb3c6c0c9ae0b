from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from steptally.callbacks.throughput.batch_sizes import BatchReader, size_from


def floats(*shape):
    return torch.empty(shape, device="meta")  # reading a value would raise


def ids(*shape):
    return torch.empty(shape, dtype=torch.long, device="meta")


@dataclass
class Text:
    input_ids: torch.Tensor
    source: str = "web"


@pytest.mark.parametrize("expected", [None, 5, 8])
@pytest.mark.parametrize(
    ("batch", "tokens"),
    [
        (floats(5, 3), None),
        (np.zeros((5, 3, 2)), None),
        ((floats(5, 3), ids(5)), None),
        ([ids(5, 7), ids(5, 7)], 35),
        ({"pixel_values": floats(5, 3, 9, 9), "input_ids": ids(5, 7)}, 35),
        ({"position_ids": ids(1, 7), "input_ids": ids(5, 7), "scale": torch.tensor(1.0)}, 35),
        ({"chosen": {"input_ids": ids(5, 7)}, "rejected": {"input_ids": ids(5, 3)}}, 50),
        (BatchEncoding({"input_ids": ids(5, 7), "attention_mask": ids(5, 7)}), 35),
        (Text(ids(5, 7)), 35),
        (namedtuple("Pair", "weights tokens")(floats(5), ids(5, 7)), 35),
        (["a", "b", "c", "d", "e"], None),
        ((floats(5, 9, 9), ids(5, 9, 9)), None),
    ],
)
def test_samples_and_tokens_come_from_shapes(batch, tokens, expected):
    assert BatchReader(expected)(batch) == (5, tokens)


def test_a_list_of_images_is_not_taken_for_three_samples():
    read = BatchReader(expected=4)
    for n in (4, 2):
        images = [floats(3, 9, 9 + i) for i in range(n)]
        assert read((images, [{"boxes": floats(7, 4)}] * n)).samples == n


def test_a_reader_sees_each_change_of_shape_dtype_and_name():
    read, reused = BatchReader(), [ids(5, 7)]
    batches = [
        (ids(5, 7), (5, 35)),
        (floats(5, 7), (5, None)),
        (reused, (5, 35)),
        ([ids(4, 7)], (4, 28)),
        ({"mask": ids(5, 7), "input_ids": ids(5, 3)}, (5, 15)),
        ({"input_ids": ids(5, 7), "mask": ids(5, 3)}, (5, 35)),
        (BatchEncoding({"input_ids": ids(5, 7)}), (5, 35)),
        (BatchEncoding({"input_ids": ids(5, 9)}), (5, 45)),
        (["a", "b"], (2, None)),
        (["a"], (1, None)),
        (reused, (5, 35)),
    ]
    for batch, size in batches:
        assert read(batch) == read(batch) == size
    reused[0] = ids(2, 7)
    assert read(reused) == (2, 14)


def test_a_pair_is_not_taken_for_two_samples():
    assert BatchReader(expected=2)([floats(4, 3), floats(4)]).samples == 4


@pytest.mark.parametrize(
    ("batch", "expected"),
    [(object(), None), ((floats(5, 2), floats(9, 2)), None), (ids(35, 4), 4)],
    ids=["no array", "lengths differ", "time first"],
)
def test_a_doubtful_batch_is_refused_with_the_fix(batch, expected):
    with pytest.raises(ValueError, match="Pass batch_size_fn="):
        BatchReader(expected)(batch)


def test_the_override_gives_samples_or_both():
    assert size_from(lambda batch: batch.shape[1], ids(35, 4)) == (4, 140)
    assert size_from(lambda batch: (4, np.int64(99)), object()) == (4, 99)
    with pytest.raises(ValueError, match="negative"):
        size_from(lambda batch: -1, object())
