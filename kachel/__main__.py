"""`python -m kachel` is the `kachel` command."""

from kachel.cli import main

main()
