"""The tree of nested phases, and the table that `print(run)` shows for it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from steptally import names
from steptally.analysis.runs.events import STEP, Totals
from steptally.text import aligned, seconds

Nesting = Mapping[str | None, tuple[str, ...]]


def nesting_of(phases: Mapping[str, Totals]) -> Nesting:
    """Return each parent's children, in the order in which they first began under it."""
    first = {
        (parent, name): start
        for name, its in phases.items()
        for parent, start in its.parents.items()
    }
    children: dict[str | None, list[str]] = {None: []}
    for parent, name in sorted(first, key=first.__getitem__):
        children.setdefault(parent, []).append(name)
    order = {names.PREFIX + phase: place for place, phase in enumerate(names.PHASES)}
    children.get(STEP, []).sort(key=lambda name: order.get(name, len(order)))
    return {parent: tuple(its_children) for parent, its_children in children.items()}


def _walk(nesting: Nesting, phases: Collection[str]) -> Iterator[tuple[str, int, str | None]]:
    """Yield each phase once, with its depth and the parent under which it is shown."""
    unended = [parent for parent in nesting if parent is not None and parent not in phases]
    orphans = [name for parent in unended for name in nesting[parent]]
    seen = set()
    for top in (*nesting[None], *orphans, *phases):  # `phases` catches cycles of parents
        stack: list[tuple[str, int, str | None]] = [(top, 0, None)]
        while stack:
            name, depth, _ = place = stack.pop()
            if name not in seen:
                seen.add(name)
                yield place
                stack += [(child, depth + 1, name) for child in reversed(nesting.get(name, ()))]


def phase_tree_text(phases: Mapping[str, Totals], nesting: Nesting) -> str:
    lines = []
    for name, depth, shown_under in _walk(nesting, phases):
        its = phases[name]
        remarks: list[str] = sorted(its.kinds & {"pause", "timer"})
        if others := sorted(p for p in its.parents if p is not None and p != shown_under):
            remarks.append(f"{'also ' * (shown_under in its.parents)}under {', '.join(others)}")
        lines.append(
            (
                "  " * depth + name,
                f"{its.count:,} {'event ' if its.count == 1 else 'events'}",
                f"{len(its.processes):,} {'process  ' if len(its.processes) == 1 else 'processes'}",
                f"{seconds(its.time)} total",
                f"{seconds(its.time / its.count)} mean",
                "; ".join(remarks),
            )
        )
    return "\n".join(aligned(lines, left=(0, 5), indent=""))
