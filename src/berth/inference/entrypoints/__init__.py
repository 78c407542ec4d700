"""The engine process's command line and private HTTP API. Its only client is the gateway."""
