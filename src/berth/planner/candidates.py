"""The devices that one model could run on, in the order in which the planner tries them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from berth.engines.base import CapacityRequest, DeviceBackend, DeviceBudget, MemoryEstimate
from berth.errors import InputError
from berth.hardware.inventory import Cpu, Device
from berth.planner.engine_choice import check_support
from berth.planner.explain.unusable import explain_unusable_devices
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import CPU_ID, ReplicaPlacement, cpu_as_device, numa_nodes_as_devices
from berth.planner.plan import Message, join_names
from berth.planner.topology import classify_gpus, is_busy

MIN_CONTEXT = 256  # tokens; a shortened context is also a multiple of this
SHORT_CONTEXT = 4096  # tokens; shortening a context below this gets a warning

Tier = tuple[Device, ...]  # devices that are tried together: only GPUs, or only parts of the CPU


class ModelCandidates:
    """A model, the devices on which its engine can run it, and memory estimates for them.

    The constructor raises InputError if there is no such device, or if the engine cannot take the
    model's settings.

    Attributes:
        backends: By device id, the backends that can run the model there, the best first.
        excluded: By device id, why the model cannot use the device.
        gpu_kinds: By device id, a number that is the same for interchangeable GPUs.
        tiers: The sets of devices to try, in order.
        parallel_configs: The ways to split one replica that meet the settings, the best first.
        estimator: The estimator of any install, for questions that involve no device.
    """

    def __init__(self, request: ModelRequest, machine: Machine) -> None:
        self.request, self.machine, self.shape = request, machine, request.checkpoint.shape
        self.name, self.engine, self.config = request.name, request.engine, request.config
        support = check_support(request, machine)
        self.excluded, device_warnings = explain_unusable_devices(request, machine, support)
        self.backends = support.backends
        gpus = [device for device in support.selection.devices if device.id in self.backends]
        self.gpu_kinds = classify_gpus(gpus)
        self.has_gpus = bool(gpus)
        self.tiers = _make_gpu_tiers(gpus)
        if self.config.spread and gpus:
            self._spread_over(gpus)
        # The CPU is a candidate only if --device names it, or if no GPU can be used.
        cpu_backends = self.backends.pop(CPU_ID, None)
        if cpu_backends and (self.config.devices or not gpus):
            self._add_cpu_tiers(machine.inventory.cpu, cpu_backends[0])

        installs = dict.fromkeys(b.install for each in self.backends.values() for b in each)
        make_estimator = partial(self.engine.estimator, request.checkpoint, self.config)
        self._estimators = {install: make_estimator(install) for install in installs}
        self._estimates: dict[object, MemoryEstimate] = {}
        self.estimator = next(iter(self._estimators.values()))
        engine_warnings = dict.fromkeys(w for e in self._estimators.values() for w in e.warnings)
        self.warnings = [*device_warnings, *engine_warnings]
        self.parallel_configs = self.estimator.parallel_configs()
        self.redundant_configs = set(filter(self.estimator.is_redundant, self.parallel_configs))
        self._check_context_and_flags()

    @property
    def fixed_context(self) -> int | None:
        """The context length, unless the planner may choose it."""
        if self.config.context:
            return self.config.context
        return self.shape.context if self.config.own_context or self.shape.is_speech else None

    def context_up_to(self, max_context: int) -> int:
        """The fixed context length, or else the model's own, limited to `max_context`."""
        return self.fixed_context or min(self.shape.context, max_context)

    def without_cpu(self) -> "ModelCandidates":
        """Returns a copy that has only the GPU tiers. The two share their cached estimates."""
        restricted = copy.copy(self)
        restricted.tiers = [tier for tier in self.tiers if tier[0].backend != "cpu"]
        return restricted

    def place(
        self, backend: DeviceBackend, budgets: Sequence[DeviceBudget], capacity: CapacityRequest
    ) -> ReplicaPlacement:
        """Estimates the memory of one replica on the given devices. The result may not fit.

        Estimates are cached by GPU kind and free memory, so that planning time is linear in the
        number of GPUs.
        """
        kinds = self.gpu_kinds
        devices = [(kinds.get(b.device.id), b.device.memory_bytes, b.free_bytes) for b in budgets]
        if (key := (backend, capacity, *devices)) not in self._estimates:
            self._estimates[key] = self._estimators[backend.install].estimate(budgets, capacity)
        return ReplicaPlacement(backend, tuple(budgets), capacity, self._estimates[key])

    def _add_cpu_tiers(self, cpu: Cpu, backend: DeviceBackend) -> None:
        """Adds the NUMA nodes, if each has enough cores for --threads, and then the whole CPU."""
        nodes, whole = numa_nodes_as_devices(cpu), cpu_as_device(cpu)
        if nodes and min(map(len, nodes.values())) >= (self.config.threads or 0):
            self.tiers.append(tuple(nodes))
        self.tiers.append((whole,))
        self.backends |= {device.id: [backend] for device in [*nodes, whole]}

    def _spread_over(self, gpus: Sequence[Device]) -> None:
        """Plans for one replica with a pipeline stage on each GPU, as --llamacpp-device asks."""
        if not set.intersection(*(set(self.backends[gpu.id]) for gpu in gpus)):
            raise InputError(
                f"No single build of {self.engine.title} can use all of "
                f"{join_names([gpu.id for gpu in gpus])}. A Vulkan build can use GPUs from any "
                f"vendor. {self.engine.finder.install_advice('vulkan')}.",
                code="no_common_backend",
            )
        config = self.config
        if config.replicas not in (None, 1) or config.pipeline_parallel not in (None, len(gpus)):
            raise InputError(
                "--llamacpp-device spreads one replica over all the devices that it lists. To use "
                "a list with --replicas or --pipeline-parallel, give it as --device.",
                code="conflicting_options",
            )
        self.config = replace(config, replicas=1, pipeline_parallel=len(gpus))
        self.tiers = [tuple(gpus)]

    def _check_context_and_flags(self) -> None:
        context, flags = self.config.context or 0, self.config.engine_args
        if context > self.shape.context and not flags.find(*self.estimator.context_extension_flags):
            raise InputError(
                f"--context {context} is longer than the {self.shape.context} tokens that model "
                f"{self.name!r} supports. Lower it, or extend the model with RoPE scaling.",
                code="context_too_long",
            )
        if flag := flags.find(*self.estimator.uncounted_flags):
            text = f"This plan does not count the effect of {flag.name} on memory."
            self.warnings.append(Message("uncounted_flag", text))


def _make_gpu_tiers(gpus: Sequence[Device]) -> list[Tier]:
    """Idle discrete GPUs come first, then all discrete ones, then integrated ones, then all."""
    discrete = tuple(gpu for gpu in gpus if not gpu.integrated)
    idle = tuple(gpu for gpu in discrete if not is_busy(gpu))
    integrated = tuple(gpu for gpu in gpus if gpu.integrated)
    return [tier for tier in dict.fromkeys([idle, discrete, integrated, tuple(gpus)]) if tier]
