"""`python -m hal`, which is the `hal` command."""

from hal.cli.main import main

if __name__ == "__main__":
    main(prog_name="hal")
