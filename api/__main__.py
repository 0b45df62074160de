"""`python -m sendledger`."""

from .ops.cli import main

main()
