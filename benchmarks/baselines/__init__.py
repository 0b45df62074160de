"""Each peer in its fastest configuration. A peer is imported only in the process that measures it."""
