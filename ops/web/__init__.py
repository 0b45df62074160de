"""The web console, the HTTP API, the metrics and the health endpoint, on one server."""
