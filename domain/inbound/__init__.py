"""The inbound aggregate: one event stream for each event received from a platform."""
