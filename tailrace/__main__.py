"""Runs the command line as `python -m tailrace`."""

from tailrace.service.cli.main import main

main(prog_name="tailrace")
