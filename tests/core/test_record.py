import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steptally.record import RecordWriter
from steptally.rows import Step
from support.readers import strict_json

NUMBERS = st.floats() | st.floats().map(np.float64)
NAMES = st.sampled_from(["data", "null", "é\u2028", "\ud800", 'a"\n'])


def spelled(number):
    return number if math.isfinite(number) else str(number)


@given(st.none() | NUMBERS, st.dictionaries(NAMES, NUMBERS), st.integers(0, 2**70))
def test_a_step_reads_back_exactly_from_one_line_of_plain_json(loss, phases, samples):
    with tempfile.TemporaryDirectory() as folder:
        record = RecordWriter(folder, "id")
        record.write(Step(3, 2, ("warmup",), loss=loss, phases=phases, samples=samples))
        record.close()
        _, line = Path(folder, "rank0-attempt1.jsonl").read_text("ascii").splitlines()
    expected = {"kind": "step", "step": 3, "axis": 2, "flags": ["warmup"], "batches": 1}
    expected |= {"samples": samples, "phases": {k: spelled(v) for k, v in phases.items()}}
    assert strict_json(line) == expected | ({} if loss is None else {"loss": spelled(loss)})
