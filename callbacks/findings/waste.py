"""Findings of time that went to something other than training.

docs/guides/reports.md has the reasons.
"""

from __future__ import annotations

from collections.abc import Iterator

from steptally import names
from steptally.callbacks.findings.evidence import Evidence, Pauses
from steptally.callbacks.findings.finding import Finding
from steptally.text import seconds, several

INPUT_BOUND = "input_bound"

_FEWEST_STEPS = 3
_DATA_SHARE = 0.15
#: The least wait per batch. Collating tensors that are already in memory can take this long.
_DATA_SECONDS = 0.002
#: The waits count as stalls when they are as uneven as if this share of the steps had them all.
_STALLING_STEPS = 0.25

#: The first step's outputs and a short last batch each recompile once, in a sound program.
_RECOMPILED_STEPS = 3
_RECOMPILE_SHARE = 0.01
_LONG_RECOMPILE_SECONDS, _LONG_RECOMPILE_SHARE = 60.0, 0.1

_PAUSE_SHARES = {names.CHECKPOINT: 0.15, names.VALIDATION: 0.25}
_PAUSE_SECONDS = 0.25
#: One pause cannot be made rarer, so it has to be longer than all the steps.
_LONE_PAUSE_SHARE, _LONE_PAUSE_SECONDS = 0.5, 1.0
_PAUSE_TEXTS = {
    names.CHECKPOINT: (
        "Saving checkpoints takes {:.0%} of the training time",
        "Save less often, save only the weights that train, or write in the background "
        "(Lightning's AsyncCheckpointIO, torch.distributed.checkpoint.async_save, or Orbax).",
    ),
    names.VALIDATION: (
        "Validation takes {:.0%} of the training time",
        "Validate less often or on less data (in Lightning, val_check_interval and "
        "limit_val_batches), in larger batches, or from checkpoints in a job of its own.",
    ),
}


def input_bound(evidence: Evidence) -> Iterator[Finding]:
    seen = evidence.loading
    # The longest wait is left out, so that a single stall is not enough.
    waited, whole = seen.time - seen.longest, seen.step_time - seen.longest
    if seen.steps < _FEWEST_STEPS or not (seen.step_time and seen.squares):
        return
    if waited < _DATA_SHARE * whole or waited < _DATA_SECONDS * seen.batches:
        return
    share, per_step = seen.time / seen.step_time, seen.time / seen.steps
    observed = (
        f"The device waited {seconds(per_step)} for data in a mean step of "
        f"{seconds(seen.step_time / seen.steps)}, over {several(seen.steps, 'step')}."
    )
    advice = (
        "Load in more worker processes (num_workers) and prefetch, or decode and preprocess the "
        "data once, ahead of training."
    )
    if seen.time**2 / seen.squares < _STALLING_STEPS * seen.steps:
        observed += f" Most of that came in a few stalls, of up to {seconds(seen.longest)}."
        advice += " If the stalls begin each epoch, keep the workers (persistent_workers=True)."
    yield Finding(
        INPUT_BOUND,
        f"Waiting for the data loader takes {share:.0%} of the step time",
        observed,
        seen.time,
        "spent waiting for data",
        advice,
        figures={"share": share, "seconds_per_step": per_step, "steps": seen.steps},
    )


def recompilation(evidence: Evidence) -> Iterator[Finding]:
    seen, whole = evidence.recompiling, evidence.step_time
    often = seen.steps >= _RECOMPILED_STEPS and seen.time >= _RECOMPILE_SHARE * whole
    if not often and seen.time < max(_LONG_RECOMPILE_SECONDS, _LONG_RECOMPILE_SHARE * whole):
        return
    causes = [f"Step {x.step:,}, {x.function}: {str(x.cause).rstrip('.')}." for x in seen.examples]
    yield Finding(
        "recompilation",
        f"{seen.steps:,} of {several(evidence.steps, 'step')} recompiled",
        " ".join([*causes, f"The last was step {seen.last_step:,}."]),
        seen.time,
        "spent compiling again",
        "Pad batches to a few fixed shapes and drop a short last one. Pass values that change as "
        "arrays, and not as static arguments or Python numbers. In torch, try dynamic=True.",
        figures={"steps": seen.steps, "causes": [x.cause for x in seen.examples]},
    )


def _is_heavy(seen: Pauses, whole: float, limit: float) -> bool:
    if seen.time >= max(_LONE_PAUSE_SECONDS, _LONE_PAUSE_SHARE * whole):
        return True
    if seen.count == 1:
        return False
    # The longest counts as the mean of the others, since the first may have compiled.
    usual = min(seen.time, (seen.time - seen.longest) * seen.count / (seen.count - 1))
    return usual >= max(_PAUSE_SECONDS, limit * (whole - seen.time + usual))


def heavy_pauses(evidence: Evidence) -> Iterator[Finding]:
    whole = evidence.step_time + sum(pauses.time for pauses in evidence.pauses.values())
    for kind, seen in evidence.pauses.items():
        if not (evidence.step_time and seen.count and _is_heavy(seen, whole, _PAUSE_SHARES[kind])):
            continue
        share = seen.time / whole
        title, advice = _PAUSE_TEXTS[kind]
        yield Finding(
            f"{kind}_heavy",
            title.format(share),
            f"{several(seen.count, kind)} took {seconds(seen.time / seen.count)} on average, "
            f"against {seconds(evidence.step_time)} for all steps after warm-up.",
            seen.time,
            f"spent in {kind}s",
            advice,
            figures={"share": share, "count": seen.count},
        )
