"""`python evaluate.py ...` is `mercury evaluate ...`; add --help for examples."""

from mercury.cli.main import run

if __name__ == "__main__":
    run("evaluate")
