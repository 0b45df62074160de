"""`messages.state`: queries, operator commands, monitoring and maintenance."""
