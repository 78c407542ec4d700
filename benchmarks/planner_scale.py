"""The time to plan 20 models on 1,024 GPUs and on 128: python -m benchmarks.planner_scale"""

import statistics
import time
from pathlib import Path

from berth.checkpoints.config_shape import shape_from_config
from berth.config.settings import DeploymentConfig
from berth.controller.prepare_machine import read_described_machine
from berth.planner.inputs import ModelRequest
from berth.planner.planning import make_plan

_PAIRS = 7
_MACHINES = {
    "one kind of card": lambda gpus: f"{gpus}xH100",
    "three kinds": lambda gpus: f"{gpus // 2}xH100+{gpus // 4}xL40S+{gpus // 4}xRTX-4090",
}


def request(index):
    """From 1 to 90 billion weights."""
    size = 2048 * (1 + index % 4)
    config = {"hidden_size": size, "intermediate_size": size * 7 // 2, "vocab_size": 128256}
    config |= {"num_hidden_layers": 16 + 5 * index, "num_attention_heads": size // 128}
    config |= {"num_key_value_heads": 8, "max_position_embeddings": 131072}
    return ModelRequest(f"model-{index}", shape_from_config(config, Path())[0], DeploymentConfig())


def seconds(hardware):
    requests, (inventory, builds) = map(request, range(20)), read_described_machine(hardware, None)
    requests = list(requests)
    start = time.perf_counter()
    make_plan(requests, inventory, builds)
    return time.perf_counter() - start


print("| Machine | 128 GPUs | 1,024 GPUs | Ratio (range) |\n|---|---|---|---|")
for title, spec in _MACHINES.items():
    pairs = [(seconds(spec(128)), seconds(spec(1024))) for _ in range(_PAIRS)]
    small, large = map(statistics.median, zip(*pairs, strict=True))
    ratios = [b / a for a, b in pairs]
    spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    print(f"| {title} | {small:.2f} s | {large:.2f} s | {spread} |")
