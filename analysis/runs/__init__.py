"""From a run record to its phases, its steps and the rank that the others waited for.

`files` finds a run, `rows` streams one file of it, and `attempts` drops the steps that were taken
again. None of them keeps a row. `gathering` packs rows into `columns`, and `run` holds them whole.
"""
