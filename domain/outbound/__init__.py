"""The outbound aggregate: one event stream for each message to send."""
