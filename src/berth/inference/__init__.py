"""The built-in inference engine.

`LLMEngine` runs it in the caller's process, and `python -m berth.inference` serves it over HTTP to
the gateway. A text request passes through these packages in order:

- `entrypoints` parses HTTP requests and writes responses.
- `text` applies the chat template, tokenizes the prompt and compiles grammars.
- `core` schedules requests into batches and manages the paged KV cache.
- `executors` runs the model and the sampler, as `executor_interface` specifies.
- `sampling` turns the sampler's output into sequences and text.

`speech` and `embedding` take the place of `text` for Whisper and for embedding models.
"""
