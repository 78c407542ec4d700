"""Helpers for describing hardware to the planner, and for reading its plans."""

GIB = 2**30

SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
WHISPER_LARGE = {
    "model_type": "whisper",
    "vocab_size": 51866,
    "num_mel_bins": 128,
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_layers": 32,
    "decoder_attention_heads": 20,
    "decoder_ffn_dim": 5120,
}
MINILM = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "vocab_size": 30522,
    "max_position_embeddings": 512,
}


def describe_gpu(index, gib, name=None, *, free_gib=None, backend="cuda", **fields):
    """Returns an entry for the `devices` of a hardware file."""
    sizes = {"memory_bytes": int(gib * GIB), "free_bytes": int((free_gib or gib) * GIB)}
    return {"id": f"{backend}:{index}", "name": name or f"GPU {gib}", **sizes, **fields}


def describe_cpu(gib, cores=32, nodes=1):
    """Returns the `cpu` of a hardware file, with its cores and memory divided among NUMA nodes."""
    each, size = cores // nodes, gib * GIB // nodes
    numa_nodes = [
        {"id": node, "cpus": f"{node * each}-{(node + 1) * each - 1}", "memory_bytes": size}
        for node in range(nodes)
    ]
    return {"cores": cores, "memory_bytes": gib * GIB, "numa_nodes": numa_nodes}


def replica_devices(plan, model=0):
    return [[device.id for device in replica.devices] for replica in plan.models[model].replicas]


def parallel_configs(plan, model=0):
    return [str(replica.parallel) for replica in plan.models[model].replicas]


def flag_value(replica, name):
    return replica.command[replica.command.index(name) + 1]


def codes(messages):
    """Returns the codes of reasons, warnings or remedies. A message without one gives None."""
    return [getattr(message, "code", None) for message in messages]
