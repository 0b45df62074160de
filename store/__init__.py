"""The event store: its mapper, recorder, group commit, outbox, blobs and leases."""
