import math
import sys

import pytest

from steptally.record import RecordWriter
from steptally.rows import Step


def lines(folder, write):
    record = RecordWriter(folder, "id")
    write(record)
    record.close()
    return (folder / "rank0-attempt1.jsonl").read_bytes().splitlines()[1:]


@pytest.mark.parametrize("odd", [{}, {"loss": math.nan}, {"user_phases": {"é": 1.0}}])
def test_steps_written_together_are_the_bytes_of_steps_written_singly(odd, tmp_path):
    steps = [Step(1, 0, time=1e-7), Step(2, 1, **odd), Step(3, 2, ("compile",), batches=2)]
    together = lines(tmp_path / "a", lambda record: record.write_steps(list(steps)))
    assert together == lines(tmp_path / "b", lambda record: list(map(record.write, steps)))
    assert together[0] == b'{"kind":"step","step":1,"axis":0,"flags":[],"time":1e-7,"batches":1}'


def test_a_thousand_steps_are_written_in_a_few_calls(tmp_path):
    steps, events = [Step(n + 1, n, loss=0.5) for n in range(1000)], []

    def write(record):
        record.write(steps[0])  # the first write starts the file's timer
        sys.setprofile(lambda frame, event, _: events.append(event))
        record.write_steps(steps[1:])
        sys.setprofile(None)

    assert len(lines(tmp_path, write)) == 1000
    assert events.count("call") <= 5
