"""Finds one optimizer's parameters and state after a step, where that is beyond doubt."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax

from steptally.adapters.jax import trees
from steptally.adapters.jax.models import Trained, is_state
from steptally.adapters.jax.trees import Path

_DEEPEST = 4


class Place(NamedTuple):
    """Where the parameters and the optimizer's state are in what a step returns."""

    params: Path
    state: Path | None  #: None for a state with no arrays


def place_in(outputs: Any, trained: Trained) -> Place | None:
    def stop(node: Any) -> bool:
        # Moments have the outline of the parameters, so the search does not enter a state.
        return is_state(node) or _fits(node, trained.state) or _fits(node, trained.params)

    params: list[Path] = []
    states: list[Path] = []
    for path, node in trees.search(outputs, stop, _DEEPEST):
        if not is_state(node):
            (states if _fits(node, trained.state) else params).append(path)
        elif getattr(node, "tx", trained.tx) is trained.tx and _fits(node.params, trained.params):
            params.append((*path, jax.tree_util.GetAttrKey("params")))
            if _fits(node.opt_state, trained.state):
                states.append((*path, jax.tree_util.GetAttrKey("opt_state")))
    params, states = _by_name(params, trained.name), _by_name(states, trained.name)
    if not jax.tree.leaves(trained.state):
        return Place(params[0], None) if len(params) == 1 else None
    return Place(params[0], states[0]) if len(params) == len(states) == 1 else None


def _fits(node: Any, wanted: Any) -> bool:
    alike = trees.structure(node) == trees.structure(wanted)
    return alike and trees.shapes_in(wanted) in trees.outlines(node)


def _by_name(paths: list[Path], name: str | None) -> list[Path]:
    return [path for path in paths if name in [*map(trees.key_name, path)]] or paths


def leaves_of(
    trained: Trained, outputs: Any, place: Place | None
) -> tuple[list[Any], list[Any]] | None:
    """Return the leaves of the parameters and of the state. NNX keeps them in its objects."""
    module, optimizer = trained.module(), trained.optimizer()
    if module is not None and optimizer is not None:
        params, state = sys.modules["flax.nnx"].state(module, optimizer.wrt), optimizer.opt_state
    elif place is not None:
        params = trees.follow(outputs, place.params)
        state = None if place.state is None else trees.follow(outputs, place.state)
    else:
        return None
    leaves = jax.tree.leaves(params), jax.tree.leaves(state)
    return leaves if len(leaves[0]) == len(trained.weights) else None


def slots_of(trained: Trained) -> list[dict[Path, int]]:
    """For each parameter, find the state's leaves that mirror it, by tree and by index."""
    params = jax.tree_util.tree_flatten_with_path(trained.params)[0]
    by_path = {path: (i, leaf.shape) for i, (path, leaf) in enumerate(params)}
    slots: list[dict[Path, int]] = [{} for _ in params]
    for index, (path, leaf) in enumerate(jax.tree_util.tree_flatten_with_path(trained.state)[0]):
        cut = next((n for n in range(len(path) + 1) if path[n:] in by_path), None)
        if cut is not None and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating):
            owner, shape = by_path[path[cut:]]
            if leaf.shape == shape:
                slots[owner][path[:cut]] = index
    return slots
