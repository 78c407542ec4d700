from berth.engines.builtin.errors import MISSING_KERNELS as NO_KERNELS  # noqa: F401
from berth.engines.builtin.install import torch_install_advice as torch_advice  # noqa: F401
from berth.engines.registry import ADAPTERS


def install_advice(engine, backend):
    return ADAPTERS[engine].install_advice(backend)
