"""Operator tools: the command line, the web server and the demo. They reach the ledger only through `messages`."""
