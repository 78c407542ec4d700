"""Snapshots of what people read. The other planner tests assert on codes and numbers."""

# ruff: noqa: E501

import json
import pickle
from dataclasses import replace

from tests.support.plans import SMALL_LLAMA, codes
from tests.support.shapes import QWEN3_30B

PLAN = """\
qwen: 2 replicas on vLLM, with KV cache for 2 full contexts of 131,072 tokens

  Replica  Devices        Parallelism  Threads  KV cache tokens  Full contexts
  1        cuda:0,cuda:1  TP2                8          248,912            1.8
  2        cuda:2,cuda:3  TP2                8          248,912            1.8

Why
  - The model runs on vLLM 0.19.0 (assumed to be installed) with the CUDA backend, because it is the
    fastest engine on these devices.
  - The context length is 131,072 tokens, which is the model's maximum.
  - Each replica uses 2 GPUs. TP2 is the smallest split that holds 1 full context. On one GPU, the
    model and one context would need 73.3 GiB, and 44.4 GiB is free.
  - The model has 2 replicas, which is as many as fit.

Other layouts
  - Use --tensor-parallel 4 to get more concurrent requests and lower latency. That layout, 1 x TP4,
    holds 8 full contexts of 131,072 tokens.

Commands (Berth adds a private --port and API key to each at launch)
  vllm serve
  vllm serve

Memory
                                            # weights  + overhead  = KV cache  x other use  . free
  cuda:0  [###################+++========]   28.5 GiB     4.5 GiB    11.4 GiB            -   1 MiB  NVIDIA L40S
  cuda:1  [###################+++========]   28.5 GiB     4.5 GiB    11.4 GiB            -   1 MiB  NVIDIA L40S
  cuda:2  [###################+++========]   28.5 GiB     4.5 GiB    11.4 GiB            -   1 MiB  NVIDIA L40S
  cuda:3  [###################+++========]   28.5 GiB     4.5 GiB    11.4 GiB            -   1 MiB  NVIDIA L40S

Unused devices
  - cuda:4: a replica needs 2 GPUs of one kind, and too few are left."""
REFUSAL = """\
Model 'qwen' does not fit. It needs 37.2 GiB more on cuda:0, where 23.5 GiB is free. The weights take 56.9 GiB, overhead takes 3.4 GiB, and a KV cache of just 256 tokens takes 402 MiB.
To make it fit, do one of these:
  - Use a checkpoint quantized to 4-bit AWQ or GPTQ. The context length would be 44,288 tokens.
  - Add 2 more GPUs like the NVIDIA GeForce RTX 4090. The context length would be 18,432 tokens.
  - Add 3 more GPUs like the NVIDIA GeForce RTX 4090.
  - Use --device cpu, which is far slower."""


def test_printed_plan_matches_its_snapshot(plan):
    result = plan("5xL40S", QWEN3_30B, name="qwen", engine_version="0.19.0")
    (model,) = result.models
    # Leave out the text that the engine and the checkpoint supply.
    reasons = [each for each in model.reasons if each.code not in ("memory_estimate", "model_size")]
    replicas = [replace(each, command=("vllm", "serve"), env={}) for each in model.replicas]
    assert str(replace(result, models=[replace(model, reasons=reasons, replicas=replicas)])) == PLAN


def test_refusal_matches_its_snapshot(refusal):
    assert (
        str(refusal("RTX-4090+128GB-RAM", QWEN3_30B, name="qwen", engine_version="0.19.0"))
        == REFUSAL
    )


def test_json_has_a_version_and_reasons_as_plain_strings(plan):
    result = plan("H100", SMALL_LLAMA)
    document = result.to_json()
    assert document == json.loads(json.dumps(document)) and document["version"] == 1
    reasons = document["models"][0]["reasons"]
    assert reasons == list(result.models[0].reasons) and {type(each) for each in reasons} == {str}


def test_codes_survive_pickling_between_ray_nodes(plan, refusal):
    (model,) = plan("H100", SMALL_LLAMA).models
    copy = pickle.loads(pickle.dumps(model))
    assert codes(copy.reasons)[:4] == [
        "engine",
        "context_full",
        "single_gpu",
        "replicas_fill_devices",
    ]
    error = refusal("RTX-4090", QWEN3_30B)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.code, codes(copy.remedies)) == (
        str(error),
        error.code,
        codes(error.remedies),
    )
