"""Builds the arguments of an engine adapter's methods, without the planner."""

from dataclasses import replace

from berth.config.flags import Flags
from berth.config.ray_options import RayOptions
from berth.config.settings import DeploymentConfig
from berth.engines.base import (
    CapacityRequest,
    DeviceBackend,
    DeviceBudget,
    EngineInstall,
    ParallelConfig,
    ReplicaPlan,
    ServedModelConfig,
)
from berth.engines.registry import ADAPTERS
from berth.hardware.inventory import Device
from berth.utils.units import GIB
from tests.support.conversations import inspect

CPU = Device("cpu", "CPU", 128 * GIB, 128 * GIB, shared_memory=True)


def gpu(size_gib=80, capability=90, index=0):
    size_bytes, architecture = size_gib * GIB, f"sm_{capability}"
    return Device(
        f"cuda:{index}",
        "GPU",
        size_bytes,
        size_bytes,
        architecture=architecture,
        mask_entry=str(index),
    )


def make_config(engine_args="", *, from_file=False, **options):
    flags = (replace(flag, from_file=from_file) for flag in Flags.parse(engine_args).items)
    return DeploymentConfig(engine_args=Flags(tuple(flags)), **options)


def make_install(engine, backend="cuda", **fields):
    return EngineInstall(engine, "program", (backend,), **fields)


def estimate(engine, checkpoint, devices, config=None, *, version=(), **request):
    """Estimate one replica on all of `devices`, by default with one context of 4,096 tokens."""
    install = make_install(engine, devices[0].backend, version=version)
    estimator = ADAPTERS[engine].estimator(checkpoint, config or make_config(), install)
    budgets = [DeviceBudget(device, device.free_bytes) for device in devices]
    request = {"parallel": ParallelConfig(pipeline=len(devices)), "context": 4096, **request}
    return estimator.estimate(budgets, CapacityRequest(**request))


def make_plan(install, devices=(CPU,), engine_args="", **fields):
    plan = ReplicaPlan(
        device_backend=DeviceBackend(install, devices[0].backend),
        devices=tuple(devices),
        parallel=ParallelConfig(),
        context=4096,
        threads=4,
        cpus=(),
        device_memory=(),
        host_bytes=0,
        spare_host_bytes=64 * GIB,
        kv_tokens=4096,
        full_contexts=1,
        max_num_seqs=1,
        flags=Flags.parse(engine_args),
        tuning_env={},
    )
    return replace(plan, **fields)


def make_served(checkpoint, template="", **fields):
    templates = replace(checkpoint.chat_templates, default=template, tool_use=template)
    served = ServedModelConfig(
        ("m",), replace(checkpoint, chat_templates=templates), {}, RayOptions()
    )
    return replace(served, template=inspect(template) if template else None, **fields)
