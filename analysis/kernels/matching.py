"""Matches ncu's kernel names to the timed kernels. An ambiguous name is left unmatched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations

from steptally.analysis.kernels.names import KernelName, may_be_same, parse
from steptally.analysis.kernels.result import Unmatched


def _candidates(name: KernelName, timed: Sequence[KernelName]) -> list[int]:
    found = [n for n, other in enumerate(timed) if may_be_same(name, other)]
    if found or name.key != name.function or name.parameters is not None:
        return found
    # ncu can print the bare function. The times list every kernel, so one instance settles it.
    # The reverse does not hold: a bare name's time is that of instances that ncu may not have seen.
    return [n for n, other in enumerate(timed) if other.function == name.function]


def _closest(name: KernelName, found: list[int], timed: Sequence[KernelName]) -> list[int]:
    """Narrow several candidates to those with the same namespaces and parameters, if any."""
    telling = not name.shortened and bool(name.scopes)
    return [n for n in found if telling and timed[n] == name] or found


def _mangles(a: KernelName, b: KernelName) -> bool:
    """Whether `a` is a mangled name of `b`'s function, though perhaps of another instance."""
    return a.key.startswith("_Z") and f"{len(b.function)}{b.function}" in a.key


def _why_none(name: KernelName, timed: Sequence[KernelName]) -> str:
    if any(_mangles(name, other) or _mangles(other, name) for other in timed):
        return "only one of the tools has mangled names; export both demangled"
    if name.key != name.function and any(other.key == name.function for other in timed):
        return "its time is summed over all template arguments; export the times with full names"
    return "no timed kernel has this name"


def match(
    profiled: Iterable[str], timed: Sequence[str]
) -> tuple[dict[int, list[str]], list[Unmatched]]:
    """Return ncu's names by the index of their kernel in `timed`, and the unmatched ones."""
    timed_names = [parse(spelling) for spelling in timed]
    names = {spelling: parse(spelling) for spelling in profiled}
    whole = {spelling: n for n, spelling in enumerate(timed) if not timed_names[n].shortened}
    claims: dict[int, list[str]] = {}
    unmatched = []
    for spelling, name in names.items():
        if spelling in whole:
            found = [whole[spelling]]
        else:
            found = _closest(name, _candidates(name, timed_names), timed_names)
        if len(found) == 1:
            claims.setdefault(found[0], []).append(spelling)
        elif found:
            reason = f"ambiguous: it fits {len(found)} timed kernels"
            if any(timed_names[n].shortened for n in found):
                reason += " with shortened names; export the times with --format csv"
            unmatched.append(Unmatched(spelling, reason))
        else:
            unmatched.append(Unmatched(spelling, _why_none(name, timed_names)))
    for position, spellings in list(claims.items()):
        # Files from two versions of ncu can spell one kernel in two ways. Two kernels cannot share.
        if not all(may_be_same(names[a], names[b]) for a, b in combinations(spellings, 2)):
            reason = f"ambiguous: {len(spellings)} profiled kernels fit one timed kernel"
            unmatched += [Unmatched(spelling, reason) for spelling in claims.pop(position)]
    return claims, unmatched
