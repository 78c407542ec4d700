"""The adapter for llama.cpp, which Berth runs as `llama-server`."""
