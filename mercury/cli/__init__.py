"""The command line. No other package imports Hydra.

`main.py` is the entry point, `commands.py` lists the commands, and each command has a module of its
own name.
"""
