"""OpenAI's API: models, completions, chat, embeddings and audio."""
