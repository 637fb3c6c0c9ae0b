from steptally.text import aligned


def test_a_table_aligns_each_column_and_leaves_no_trailing_space():
    rows = [("data", "1.00 s", "mean"), ("optimizer", "12.0 ms", "")]
    assert aligned(rows, left=(0, 2)) == ["  data        1.00 s  mean", "  optimizer  12.0 ms"]
    assert aligned([("a", "1")], min_widths={1: 4}, indent="") == ["a     1"]
    assert aligned([]) == []


def test_a_name_with_a_line_break_stays_in_its_column():
    assert aligned([("a\nb", "1"), ("c", "2")]) == ["  a\\nb  1", "  c     2"]
