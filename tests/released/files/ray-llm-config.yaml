model_loading_config:
  model_id: from-ray
  model_source: ./llama
engine_kwargs:
  max_model_len: 2048
  tensor_parallel_size: 2
deployment_config:
  num_replicas: 1
