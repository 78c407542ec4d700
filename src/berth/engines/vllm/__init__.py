"""The adapter for vLLM, which Berth runs as `vllm serve`."""
