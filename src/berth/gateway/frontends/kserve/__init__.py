"""The KServe v2 inference protocol, with the extensions that Triton's clients use.

`frontend` (HTTP) and `grpc_server` are two transports for `service`, which maps tensors to Berth's
requests with `text` and `speech`.
"""
