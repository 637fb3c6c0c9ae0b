"""samples, tokens, and both per second."""

from __future__ import annotations

from collections.abc import Sequence

from steptally import names
from steptally.callbacks.measurement import Ratio, known, times
from steptally.position import add_known
from steptally.rows import Row, Start, Step


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


class Throughput:
    """This rank's counts, times the data-parallel size."""

    def __init__(self) -> None:
        self._start = Start()
        self._samples: int | None = None
        self._tokens: int | None = None
        self._sample_rate = Ratio()
        self._token_rate = Ratio()

    def add(self, row: Row) -> None:
        if isinstance(row, Start):
            self._start, self._samples, self._tokens = row, row.samples, row.tokens

    def add_steps(self, steps: Sequence[Step], ordinary: Sequence[Step]) -> None:
        replicas = self._start.replicas
        self._samples = add_known(self._samples, _total([s.samples for s in steps]), replicas)
        self._tokens = add_known(self._tokens, _total([s.tokens for s in steps]), replicas)
        sized = [step for step in ordinary if step.samples is not None]
        self._sample_rate.add([(step.samples or 0) * replicas for step in sized], times(sized))
        sized = [step for step in ordinary if step.tokens is not None]
        self._token_rate.add([(step.tokens or 0) * replicas for step in sized], times(sized))

    def metrics(self, whole_run: bool) -> dict[str, float]:
        return known(
            {
                names.SAMPLES: self._samples,
                names.SAMPLES_PER_SECOND: self._sample_rate.value(whole_run),
                # A skipped batch holds zero tokens, which does not make this a run on text.
                names.TOKENS: self._tokens or None,
                names.TOKENS_PER_SECOND: self._token_rate.value(whole_run) or None,
            }
        )

    def next_window(self) -> None:
        self._sample_rate.next_window()
        self._token_rate.next_window()

    def notes(self) -> list[str]:
        if self._start.samples is None:
            return ["samples and tokens are absent: the run resumed from a point with no totals."]
        if self._samples is None:
            return []  # the fault that caused this has left its own note
        notes = []
        if self._samples and not self._sample_rate.bottom:
            notes.append("samples_per_second is absent: no step after warm-up was timed.")
        if self._start.tokens is None and self._token_rate.top:
            notes.append("tokens is absent: the run resumed from a point with no total.")
        elif self._tokens is None:
            notes.append("tokens is absent: a batch held no token ids.")
        return notes
