"""How phases nest, and their table with one line for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from steptally import names
from steptally.analysis.runs.events import STEP, Event
from steptally.text import printable, seconds

Nesting = Mapping[str | None, tuple[str, ...]]


def nesting_of(events: Mapping[str, Sequence[Event]]) -> Nesting:
    """Each parent's children, in the order in which they first began under it."""
    first: dict[tuple[str | None, str], float] = {}
    for name, its_events in events.items():
        for event in its_events:
            first.setdefault((event.parent, name), event.start)
    children: dict[str | None, list[str]] = {None: []}
    for parent, name in sorted(first, key=first.__getitem__):
        children.setdefault(parent, []).append(name)
    order = {names.PREFIX + phase: place for place, phase in enumerate(names.PHASES)}
    children.get(STEP, []).sort(key=lambda name: order.get(name, len(order)))
    return {parent: tuple(its_children) for parent, its_children in children.items()}


def _walk(nesting: Nesting, phases: Sequence[str]) -> Iterator[tuple[str, int, str | None]]:
    """Each phase once, with its depth and the parent under which it is shown."""
    unended = [parent for parent in nesting if parent is not None and parent not in phases]
    orphans = [name for parent in unended for name in nesting[parent]]
    seen = set()
    for top in (*nesting[None], *orphans, *phases):  # the last for names in a circle
        stack: list[tuple[str, int, str | None]] = [(top, 0, None)]
        while stack:
            name, depth, _ = place = stack.pop()
            if name not in seen:
                seen.add(name)
                yield place
                stack += [(child, depth + 1, name) for child in reversed(nesting.get(name, ()))]


def outline(events: Mapping[str, Sequence[Event]], nesting: Nesting) -> str:
    lines = []
    for name, depth, shown_under in _walk(nesting, list(events)):
        its = events[name]
        total = sum(event.time for event in its)
        processes = len({(event.host, event.process) for event in its})
        remarks: list[str] = sorted({event.kind for event in its} & {"pause", "timer"})
        parents = {event.parent for event in its if event.parent not in (None, shown_under)}
        if parents:
            also = "also " * any(event.parent == shown_under for event in its)
            remarks.append(f"{also}under {', '.join(sorted(map(str, parents)))}")
        lines.append(
            (
                "  " * depth + printable(name),
                f"{len(its):,} {'event ' if len(its) == 1 else 'events'}",
                f"{processes:,} {'process  ' if processes == 1 else 'processes'}",
                f"{seconds(total)} total",
                f"{seconds(total / len(its))} mean",
                printable("; ".join(remarks)),
            )
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]).rstrip()
        for label, *figures, remark in lines
    )
