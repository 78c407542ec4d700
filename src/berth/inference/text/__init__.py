"""Between a client's text and the model's tokens."""
