"""The job queue: finds unfinished messages, and processes each partition in order."""
