from types import SimpleNamespace

from berth.engines.builtin.adapter import _check_gpu
from berth.engines.registry import ADAPTERS
from berth.engines.vllm.adapter import _unsupported_gpu_reason
from berth.planner import plan


def _wrap(adapter):
    class Estimator(adapter.estimator_class):
        spreads_freely = adapter.capabilities.prefers_layer_split
        settle = adapter.absorb_flags

        def __init__(self, shape, config, install):
            super().__init__(SimpleNamespace(shape=shape), config, install)

        def parallel_configs(self):
            return [plan.ParallelConfig(p.tensor, p.pipeline) for p in super().parallel_configs()]

        def objection(self, device):
            if adapter.name == "vllm":
                return _unsupported_gpu_reason(self.shape, self.config, device, self.install)
            verdict = _check_gpu(self.config, device) if adapter.name == "builtin" else None
            return verdict and verdict.reason

    return Estimator


SIZERS = {name: _wrap(adapter) for name, adapter in ADAPTERS.items()}
