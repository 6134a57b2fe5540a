"""`python -m mercury` runs the `mercury` command."""

from mercury.cli.main import main

if __name__ == "__main__":
    main()
