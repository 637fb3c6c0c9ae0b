"""From a run record to its phases, its steps and the rank that the others waited for.

`files` finds a run and `rows` streams one file of it. Neither keeps a row, so they serve a record
of any length. `run` holds a whole one in memory.
"""
