"""Tasks, the runs that score a model on them, and tables of those runs."""
