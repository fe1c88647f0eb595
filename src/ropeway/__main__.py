"""`python -m ropeway`."""

from ropeway.cli.main import main

main()
