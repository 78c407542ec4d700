"""Turns prompts into engine requests: chat templates, tokenization and grammars."""
