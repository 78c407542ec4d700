# Uses every key of a version 1 deployment. A key that would contradict another is `auto` at the
# top, and has a real value under one of the models.
$schema: deployment.json
version: 1

host: 127.0.0.1
port: 6001-6002
grpc_port: "off"
allow_anonymous: true
allow_host: [models.example]
allow_origin: [https://app.example]
max_loaded: 8
env_file: ./engine.env
start_seconds: 600
stall_seconds: 45
drain_seconds: 5
ray_seconds: 30

max_body_bytes: 1MiB
max_upload_bytes: 2MB
max_tensor_bytes: 3M
max_held_bytes: 64MiB
max_json_depth: 10
max_json_values: 1k
max_messages: 3
max_prompts: 4
max_stop_strings: 2
max_request_tokens: 4k
max_audio_seconds: 60
max_queue: 16
client_seconds: 20

device: auto
exclude_device: integrated
engine: auto
engine_path: []
engine_args: ""
backend: auto
replicas: auto
min_replicas: auto
max_replicas: auto
tensor_parallel: auto
pipeline_parallel: auto
context: 4k
concurrency: auto
threads: auto
precision: auto
executor: auto
kv_tokens: auto
speculation: auto
split_reasoning: false
on_demand: false
pinned: false
idle_seconds: 120
llamacpp: auto
llamacpp_device: auto
llamacpp_args: ""

models:
  - recipe: recipe.yaml
    replicas: 1
    pinned: true
    sampling: {temperature: 0.2}
  - source: ./llama
    name: parallel
    description: Two GPUs under vLLM.
    engine: vllm
    engine_args:
      vllm: {max_num_seqs: 32, enable_prefix_caching: false}
    backend: cuda
    device: 2,3
    tensor_parallel: 2
    pipeline_parallel: 1
    concurrency: 4
    precision: float16
    min_replicas: 1
    max_replicas: 2
  - source: ./llama
    name: small
    engine: builtin
    device: cpu
    replicas: 2
    threads: 2
    precision: int4
    executor: cpu
    kv_tokens: 8k
    speculation: "off"
    split_reasoning: true
    on_demand: true
    idle_seconds: 30
  - source: ./model.gguf
    mmproj: ./projector.gguf
    name: lemonade
    llamacpp: cuda
    llamacpp_device: cuda:0
    llamacpp_args: [--top-k 40]
    ctx_size: 2048
