"""Audio input: decoding an upload into 16 kHz samples, and those into log-mel frames."""
