"""`python sample.py ...` is `mercury sample ...`; add --help for examples."""

from mercury.cli.main import run

if __name__ == "__main__":
    run("sample")
