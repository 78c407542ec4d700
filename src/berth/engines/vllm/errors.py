"""The messages in vLLM's log that explain a failure."""

from berth.engines.base.errors import COMMON_CAUSES

# The first match wins. The last two patterns also occur in a healthy log, so they must stay last.
CAUSES = {
    r"estimated maximum model length|larger than the (maximum number of tokens|available KV)": (
        "the KV cache cannot hold the context. Lower --context"
    ),
    r"Free memory on device": "another program has taken GPU memory since the plan was made",
    r"architectures .* are not supported|does not recognize this arch": (
        "this version of vLLM does not know the model's architecture. Update vLLM"
    ),
    r"GatedRepo|gated repo": "the model is gated. Set HF_TOKEN",
    **COMMON_CAUSES,
    r"trust_remote_code": "the model has its own code, which --trust-remote-code allows",
    r"NCCL": "the GPUs could not reach each other. Try NCCL_P2P_DISABLE=1, or --pipeline-parallel",
}
