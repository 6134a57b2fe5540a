"""Reports that put evaluations side by side.

`runs.py` finds the runs and decides which may be compared. `tables.py` builds the tables,
`formats.py` renders them, and `plots.py` draws the plots. `publish.py` puts these together.
"""
