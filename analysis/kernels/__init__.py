"""`steptally nsight`: whole-model utilization from the hardware counters of each kernel.

To read a file, `source` gives its text, `rows`, `cells` and `table_formats` or else `trace` parse
it, and `files` collects the results. To join files, `names` and `matching` pair up the kernels,
`weighting` makes the `result`, and `table` prints it. `run`, `launcher` and `processes` profile a
command for `--run`.
"""
