"""Reports that put evaluations, or training runs, side by side.

`runs.py` and `training_runs.py` find the runs, and `selection.py` decides which share a row.
`tables.py` and `replies.py` build the tables, and `formats.py` renders them. `plots.py` and
`curves.py` draw, in the style of `figures.py`. `publish.py` puts these together.
"""
