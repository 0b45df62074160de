"""Protocol clients and authentication that several adapters share."""
