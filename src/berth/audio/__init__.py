"""From an upload to samples, and from samples to log-mel frames."""
