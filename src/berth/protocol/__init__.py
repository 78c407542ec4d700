"""OpenAI's wire formats and routes, shared by the gateway and the built-in engine."""
