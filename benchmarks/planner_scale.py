"""The CPU time to plan 20 models on 128 GPUs and on 1,024: python -m benchmarks.planner_scale"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import format_spread
from berth.checkpoints.store import open_checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.discovery import assume_installs
from berth.engines.registry import ADAPTERS
from berth.hardware.hardware_file import load_hardware
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.planning import make_plan

_MODEL_COUNT = 20
_REPEATS = 7
_HARDWARE = {
    "one kind of GPU": lambda gpus: f"{gpus}xH100",
    "three kinds": lambda gpus: f"{gpus // 2}xH100+{gpus // 4}xL40S+{gpus // 4}xRTX-4090",
}


def make_request(index):
    """Returns a model of 1 to 90 billion parameters, depending on `index`."""
    size = 2048 * (1 + index % 4)
    config = {"hidden_size": size, "intermediate_size": size * 7 // 2, "vocab_size": 128256}
    config |= {"num_hidden_layers": 16 + 5 * index, "num_attention_heads": size // 128}
    config |= {"num_key_value_heads": 8, "max_position_embeddings": 131072, "model_type": "llama"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        checkpoint = open_checkpoint(Path(folder))
    return ModelRequest(f"model-{index}", checkpoint, DeploymentConfig(), ADAPTERS["vllm"])


def time_plan(hardware):
    requests = [make_request(index) for index in range(_MODEL_COUNT)]
    machine = Machine(*assume_installs(load_hardware(hardware)), ADAPTERS)
    start = time.process_time()
    make_plan(requests, machine)
    return time.process_time() - start


def main():
    print("| Machine | 128 GPUs | 1,024 GPUs | Ratio (range) |\n|---|---|---|---|")
    for title, describe in _HARDWARE.items():
        pairs = [(time_plan(describe(128)), time_plan(describe(1024))) for _ in range(_REPEATS)]
        small, large = map(statistics.median, zip(*pairs, strict=True))
        ratios = format_spread([second / first for first, second in pairs], ".1f", "x")
        print(f"| {title} | {small:.2f} s | {large:.2f} s | {ratios} |")


if __name__ == "__main__":
    main()
