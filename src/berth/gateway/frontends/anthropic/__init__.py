"""The front end for Anthropic's Messages API."""
