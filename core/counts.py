"""Parameter counts, and names for the groups that hold them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

_MOST_MODULES = 3
_DEEPEST = 4


@dataclass(frozen=True)
class ParamCount:
    """A model's parameters, each counted once and at its full logical size.

    A tensor that two optimizers share counts in both of their groups, and once in `trainable`.
    """

    trainable: int
    frozen: int
    groups: Mapping[str, int] = field(default_factory=dict)
    #: Parameters that want gradients but sit in no optimizer. They are part of `frozen`.
    unoptimized: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        return self.trainable + self.frozen

    def unoptimized_warning(self) -> str | None:
        if not self.unoptimized:
            return None
        return (
            f"these parameters require gradients but are in no optimizer, so they count as "
            f"frozen: {listed(self.unoptimized)}. Add them to an optimizer, or freeze them."
        )


def listed(paths: Sequence[str]) -> str:
    """Join the names of parameters for a warning, and abbreviate a long list."""
    more = f" and {len(paths) - 8} more in {module_name(paths)}" if len(paths) > 8 else ""
    return ", ".join(paths[:8]) + more


def module_name(paths: Sequence[str], depth: int = 1) -> str:
    """Return a name for the modules that hold these dotted parameter paths, such as `unet`."""
    modules = _modules(paths, depth)
    if len(modules) > _MOST_MODULES:
        modules[_MOST_MODULES - 1 :] = [f"{len(modules) - _MOST_MODULES + 1}_more"]
    # A dash, because some loggers refuse "+" and "," in a metric's name.
    return "-".join(modules) or "params"


def _modules(paths: Sequence[str], depth: int) -> list[str]:
    owners = (path.split(".")[:-1] or [path] for path in paths)
    # Sorted, as JAX sorts a tree's keys, so that a network has one name in every framework.
    return sorted({".".join(owner[:depth]) for owner in owners})


def name_groups(groups: Sequence[tuple[str | None, Sequence[str]]]) -> list[str]:
    """Name each parameter group uniquely, from its own name (or None) and its paths."""
    plain = [own or module_name(paths) for own, paths in groups]
    reserved = {own for own, _ in groups if own}
    names: list[str] = []
    for index, (own, paths) in enumerate(groups):
        name = plain[index]
        if not own:
            rivals = [p for i, (_, p) in enumerate(groups) if i != index and plain[i] == name]
            name = _deeper_name(paths, rivals) or name
        names.append(_unique(name, names if own else {*names, *reserved}))
    return names


def _deeper_name(paths: Sequence[str], rivals: Sequence[Sequence[str]]) -> str | None:
    """Tell groups inside one module apart by their submodules, if a short name can."""
    if not rivals:
        return None
    for depth in range(2, _DEEPEST + 1):
        mine = _modules(paths, depth)
        if len(mine) > _MOST_MODULES:
            break
        if all(set(mine).isdisjoint(_modules(rival, depth)) for rival in rivals):
            return module_name(paths, depth)
    return None


def _unique(name: str, taken: Collection[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
