"""The HTTP client that the commands use to talk to a running server."""
