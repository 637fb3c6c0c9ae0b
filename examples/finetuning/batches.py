"""From examples to batches: what is held out, and what goes into a batch together."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, default_collate

from finetuning.pictures import DataError, Example, Pictures

Batch = dict[str, torch.Tensor]
#: The indices of examples that are drawn together: one, or in DreamBooth one of each kind.
Row = tuple[int, ...]

#: The length to which the Flux and Wan pipelines pad a prompt for T5. CLIP's own limit is lower.
LONGEST_PROMPT = 512
_WATCHED = 8


class Shape(NamedTuple):
    """Of the pixels that are trained on."""

    width: int
    height: int
    frames: int | None = None  #: None for images


class Data:
    """Sets of examples that are trained on side by side. A shorter set goes round again."""

    def __init__(self, sets: Sequence[Sequence[Example]], held_out: int) -> None:
        self.sets = sets
        self.examples = [example for examples in sets for example in examples]
        if held_out >= (smallest := min(map(len, sets))):
            raise DataError(f"--held-out {held_out} leaves none of {smallest} images to train on.")
        kept, trained, start = [], [], 0
        for examples in sets:
            indices = range(start, start := start + len(examples))
            kept.append(random.Random(0).sample(indices, held_out))
            trained.append(sorted(set(indices) - set(kept[-1])))
        self.trained: list[Row] = [
            tuple(indices[n % len(indices)] for indices in trained)
            for n in range(max(map(len, trained)))
        ]
        #: Where nothing is held out, the loss is watched on a few of the rows that are trained on.
        self.watched: list[Row] = list(zip(*kept, strict=True)) or self.trained[:_WATCHED]

    def pictures(self, shape: Shape) -> Pictures:
        return Pictures(self.examples, (shape.width, shape.height), shape.frames)


class Rows(Dataset[list[Any]]):
    def __init__(self, items: Dataset[Any], rows: Sequence[Row]) -> None:
        self.items = items
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[Any]:
        return [self.items[item] for item in self.rows[index]]


def prompt_length(tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, LONGEST_PROMPT))


class Collate:
    """Puts the first set's items before the second's, and turns the captions into token ids."""

    def __init__(self, components: Mapping[str, Any]) -> None:
        self.tokenizers = {
            name.removeprefix("tokenizer"): part
            for name, part in components.items()
            if name.startswith("tokenizer")
        }

    def __call__(self, rows: Sequence[Sequence[Any]]) -> Batch:
        batch = default_collate([item for items in zip(*rows, strict=True) for item in items])
        captions = batch.pop("caption")
        for suffix, tokenizer in self.tokenizers.items():
            length = prompt_length(tokenizer)
            text = tokenizer(captions, padding="max_length", max_length=length, truncation=True)
            batch[f"input_ids{suffix}"] = torch.tensor(text.input_ids)
            batch[f"attention_mask{suffix}"] = torch.tensor(text.attention_mask)
        return dict(batch)
