"""The replayer: claims unfinished messages, orders them, and performs the deciders' actions through the adapters."""
