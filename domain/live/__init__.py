"""Live messages: previews followed by a final, all recorded in the final's outbound stream."""
