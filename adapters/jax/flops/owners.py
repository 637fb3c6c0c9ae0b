"""Tells which of a program's arguments are weights, and of which top-level module."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from steptally.adapters.jax import trees
from steptally.adapters.jax.models import Matrix, Model, dotted


class Owners:
    """Finds the module of a weight, by the array's identity or by its path in the arguments."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._by_size: defaultdict[int, list[Matrix]] = defaultdict(list)
        for matrix in model.matrices:
            self._by_size[matrix.size].append(matrix)
        self._by_identity: dict[int, str] = {}
        self._paths: dict[int, trees.Path] = {}
        #: For a step that holds its model itself, whose first arrays are gone after one update.
        self._by_place: dict[tuple[int, int, tuple[int, ...]], str] = {}

    def look_at(self, arguments: Mapping[int | str, Any]) -> None:
        """Index a call's arguments. Call it first, since NNX changes its arguments in place."""
        alive = [(matrix.array(), matrix.module) for matrix in self._model.matrices]
        self._by_identity = {id(array): module for array, module in alive if array is not None}
        leaves, _ = jax.tree_util.tree_flatten_with_path({str(k): v for k, v in arguments.items()})
        self._paths = {id(leaf): path for path, leaf in leaves}

    def of(self, arrays: Sequence[Any]) -> list[str | None]:
        modules = []
        for index, array in enumerate(arrays):
            place = (len(arrays), index, trees.shape_of(array))
            if (module := self._find(array)) is not None:
                self._by_place[place] = module
            modules.append(module if id(array) in self._paths else self._by_place.get(place))
        return modules

    def _find(self, array: Any) -> str | None:
        if len(shape := trees.shape_of(array)) < 2:
            return None
        if (module := self._by_identity.get(id(array))) is not None:
            return module
        if (path := self._paths.get(id(array))) is None:
            return None
        names, size = [trees.key_name(key) for key in path], math.prod(shape)
        place = f".{dotted(names)}"
        sizes = {size, size // (self._model.devices or 1)}
        alike = [matrix for each in sizes for matrix in self._by_size.get(each, ())]
        modules = {matrix.module for matrix in alike if place.endswith(f".{matrix.path}")}
        if len(modules) > 1:  # as with a student and its teacher
            modules &= set(names)
        return modules.pop() if len(modules) == 1 else None
