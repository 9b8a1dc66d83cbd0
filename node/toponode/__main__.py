"""`python -m toponode` is the `toponode` command."""

from toponode.cli import main

main()
