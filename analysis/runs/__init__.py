"""Reads a run record: its steps, its phases, and the rank that the others waited for.

`files` finds a run, `record_file` streams one file of it, and `attempts` drops the steps that were
repeated after a resume. None of them keeps a row. `column_builders` packs rows into `columns` for a
report, and `run` keeps them all for `load`.
"""
