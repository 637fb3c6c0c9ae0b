"""A gauge that a start row declares reaches every output, with no code of its own."""

import base64
import csv
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from steptally.analysis import compare, load, report
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Part
from steptally.callbacks.tables import summary_table
from steptally.gauges import gauge_fields, gauge_readings
from steptally.rows import End, GaugeInfo, Start, Step
from support.records import steps, write

GAUGES = (
    GaugeInfo("power", "W", "mean", True),
    GaugeInfo("reserved_memory", "bytes", "max", True),
    GaugeInfo("energy", "J", "last", True),
    GaugeInfo("device_busy", "ratio", "mean", False),
    GaugeInfo("never_read", "W", "max", True),
)


def rows(watts=100.0):
    """Six steps, of which the even ones have readings, and an end that has two more."""
    readings = {
        2: {"power": watts, "reserved_memory": 3 * 2**30, "device_busy": 0.25, "memory": 5},
        4: {"power": 2 * watts, "reserved_memory": 2**30, "energy": 7.0, "peak_memory": 2**31},
        6: {"power": 6 * watts, "device_busy": 0.5, "undeclared": 1.0},
    }
    taken = steps([{"forward": 1.0}] * 6)
    last = gauge_fields({"energy": 9.5, "device_busy": 0.75}, End)
    return [
        *(row._replace(**gauge_fields(readings.get(row.step, {}))) for row in taken),
        End(True, 6.0, **last),
    ]


def record(folder="run", watts=100.0, **options):
    write(rows(watts), folder=folder, end=False, **{"gauges": GAUGES, **options})
    return folder


def test_readings_come_back_from_a_row_whichever_field_holds_them():
    readings = {"memory": 5, "power": np.float32(1.5), "loss": 2, "a": None, "b": math.nan}
    step = Step(1, 0, loss=9.0, **gauge_fields(readings))
    assert (step.memory, step.gauges) == (5, {"power": 1.5, "loss": 2})
    assert [gauge_readings([step], name) for name in readings] == [[5], [1.5], [2], [None], [None]]
    end = End(True, **gauge_fields({"memory": 5, "peak_memory": 6}, End))
    assert [gauge_readings([end], name) for name in ("memory", "peak_memory")] == [[5], [6]]


def test_the_loggers_and_the_summary_get_the_logged_gauges():
    entries = []
    aggregator = Aggregator(Part.TRAINING, Guard(), loggers={"logger": entries.append})
    for number, row in enumerate([Start(gauges=GAUGES), *rows()]):
        aggregator.add(row)
        if number in (4, 5, 7):
            aggregator.log()
    lasting = {"peak_memory": 2**31, "reserved_memory": 3 * 2**30}
    assert [entry.metrics for entry in entries] == [
        {**lasting, "power": 150, "energy": 7},
        {**lasting, "energy": 7},
        {**lasting, "power": 600, "energy": 9.5},
    ]
    summary = aggregator.summary()
    assert {**summary, "notes": []} == {
        "steps": 6,
        **lasting,
        "power": 300,
        "energy": 9.5,
        "notes": [],
    }
    assert summary_table(summary, None, aggregator.gauges).splitlines()[1:5] == [
        "  peak memory      2.00 GiB",
        "  power               300 W  on average",
        "  reserved memory  3.00 GiB",
        "  energy             9.50 J",
    ]


def test_the_report_and_its_json_have_every_declared_gauge():
    record(world_size=2)
    result = report(record(watts=200.0, rank=1, world_size=2))
    assert "device_busy" not in result.summary()
    found = json.loads(json.dumps(result.to_dict()))
    assert [found.get(gauge.name) for gauge in GAUGES] == [300, 3 * 2**30, 9.5, 0.5, None]
    assert type(found["reserved_memory"]) is int
    assert not {"memory", "undeclared"} & found.keys()
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "power (mean) 600 W on rank 1; the least is 300 W" in lines
    assert "device busy (mean) 50.0% on rank 0; the least is 50.0%" in lines
    assert load("run").steps[1][5].gauges["power"] == 1200


def test_a_way_of_combining_from_a_later_release_gives_no_number():
    found = report(record(gauges=(GaugeInfo("power", "W", "median", True),))).to_dict()
    assert "power" not in found and found["steps"] == 6


def test_the_csv_export_has_a_row_for_each_reading_and_replaces_its_own_files():
    files = report(record()).write_csv("csv")
    assert {file.stem for file in files if file.name.startswith("gauge-")} == {
        f"gauge-{gauge.name}" for gauge in GAUGES[:4]
    }
    lines = csv.DictReader(Path("csv/gauge-power.csv").read_text().splitlines())
    assert [(x["step"], float(x["value"]), x["unit"]) for x in lines] == [
        ("2", 100, "W"),
        ("4", 200, "W"),
        ("6", 600, "W"),
    ]
    report(record("plain", gauges=None)).write_csv("csv")
    assert sorted(file.name for file in Path("csv").iterdir()) == ["forward.csv", "step.csv"]


def test_compare_shows_each_gauge_in_its_unit():
    result = compare(record("a"), record("b", watts=150.0))
    assert result.changes["power"].change == pytest.approx(0.5)
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert {"power 300 W 450 W +50.0%", "device_busy 50.0% 50.0% 0%"} <= set(lines)
    assert "memory" not in result.changes


def test_the_page_charts_each_gauge_and_heads_with_the_logged_ones():
    report(record()).write_html("page.html")
    page = Path("page.html").read_text()
    titles = set(re.findall(r'<section id="gauge-\d+"[^>]*><h2>(.*?)</h2>', page))
    assert titles == {"Power", "Reserved memory", "Energy", "Device busy"}
    tiles = dict(re.findall(r"<dt>(.*?)</dt><dd><b>(.*?)</b>", page))
    assert (tiles["Power"], tiles["Reserved memory"]) == ("300 W", "3.00 GiB")
    assert "Device busy" not in tiles
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["gauge-1"]
    values = base64.b64decode(data["lines"][0]["value"]["bytes"])
    assert (data["unit"], np.frombuffer(values).tolist()) == ("W", [100, 200, 600])
