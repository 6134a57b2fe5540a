"""`python train.py ...` is `mercury train ...`; add --help for examples."""

from mercury.cli.main import run

if __name__ == "__main__":
    run("train")
