import itertools

import pytest

from steptally import TallyWarning
from steptally.analysis import report
from steptally.callbacks.gauges import Gauge
from steptally.record import RecordWriter
from steptally.rows import GaugeInfo
from support.readers import Logged
from support.scripted import Loop


def test_one_declaration_reaches_the_loggers_the_summary_and_the_record():
    fan = Gauge(GaugeInfo("fan_speed", "rpm", "max", logged=True), itertools.count(10).__next__)
    logged = Logged()
    loop = Loop(gauges=[fan], loggers=[logged], log_every=5, record=RecordWriter("run", "id"))
    summary = loop.run()
    # It is read in the first step, in each logged one, and at the end.
    assert logged.series("fan_speed") == {4: 11, 9: 12, 11: 13}
    assert summary["fan_speed"] == report("run").summary()["fan_speed"] == 14


def test_a_gauge_that_fails_takes_no_other_with_it():
    broken = Gauge(GaugeInfo("fan_speed", "rpm", "max", logged=True), lambda: "fast")
    working = Gauge(GaugeInfo("heat", "K", "mean", logged=True), lambda: 300)
    with pytest.warns(TallyWarning, match="reading fan speed failed") as caught:
        summary = Loop(gauges=[broken, working]).run()
    assert len(caught) == 1 and "fan_speed" not in summary
    assert (summary["heat"], summary["step_time"]) == (300, 1)
