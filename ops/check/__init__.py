"""`sendledger check --send`: tests a channel with real messages."""
