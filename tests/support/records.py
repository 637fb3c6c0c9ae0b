"""Writes run records with the real writer, as any number of hosts and processes would."""

from unittest import mock

from steptally.record import RecordWriter
from steptally.rows import End, Span, Start, Step


def write(
    rows,
    rank=0,
    world_size=1,
    began=1000.0,
    process=None,
    folder="run",
    end=True,
    setup=None,
    **start,
):
    with (
        mock.patch("os.getpid", lambda: process or 100 + rank),
        mock.patch("socket.gethostname", lambda: f"host{rank // 2}"),
    ):
        writer = RecordWriter(
            folder, f"id of {rank}", rank=rank, world_size=world_size, setup=setup
        )
        for row in [Start(wall_time=began, **start), *rows, *[End(True)] * end]:
            writer.write(row)
        writer.close()
    return writer.folder / f"rank{rank}-attempt{writer.attempt}.jsonl"


def span(name, start, end, parent=None, pause=False, **fields):
    return Span(name, pause, parent, start, end, end - start, **fields)


def steps(all_phases, first=1, **fields):
    """One after the other. A "wait" lies in backward, a "barrier" in other, a "pause" outside."""
    now, rows = 0.0, []
    for number, phases in enumerate(map(dict, all_phases), first):
        pause, waits = phases.pop("pause", 0), {}
        for name, phase in (("wait", "backward"), ("barrier", "other")):
            if name in phases:
                waits[name] = phases.pop(name)
                phases[phase] += waits[name]
        time, flags = sum(phases.values()), ("warmup",) * (number == first)
        start, now = now, now + pause + time
        rows.append(Step(number, number - 1, flags, start, now, time, phases, **waits, **fields))
    return rows
