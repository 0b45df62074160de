"""The call journal: the progress of a worker's calls between their two commits, which survives a process crash."""
