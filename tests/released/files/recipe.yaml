# Uses every key of a version 1 recipe.
$schema: recipe.json
version: 1
source: ./model.gguf
mmproj: ./projector.gguf
name: [coder, coder-alias]
description: A recipe with every key.
engine: llamacpp
engine_args: -b 4096 -ub 1024
context: 32k
precision: auto
backend: cuda
device: cuda:1
split_reasoning: true
sampling:
  temperature: 0.6
  top_p: 0.9
  top_k: 20
  min_p: 0.05
  seed: 7
  max_tokens: 2k
  stop: [END]
  presence_penalty: 0.5
  frequency_penalty: 0.25
  repetition_penalty: 1.1
  num_beams: 1
  length_penalty: 1.0
  early_stopping: false
  chat_template_kwargs: {enable_thinking: false}
