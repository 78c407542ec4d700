"""Finds changes that would make a model fit. Each one is planned before it is suggested."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.engines.base import find_largest
from berth.errors import InputError
from berth.hardware.inventory import Device, Links
from berth.planner.allocation import allocate, find_longest_context
from berth.planner.candidates import MIN_CONTEXT, ModelCandidates
from berth.planner.engine_choice import choose_engine_again
from berth.planner.explain.other_engines import reaches
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import cpu_as_device
from berth.planner.plan import Message
from berth.utils.units import format_size, pluralize

_MAX_EXTRA_GPUS = 63
_FIRST_EXTRA_INDEX = 100_000  # above any real GPU's
_USEFUL_CONTEXT = 16384  # tokens; what smaller or offloaded weights should leave room for
_MIN_WEIGHTS_PERCENT = 15  # the most that quantizing a GGUF is expected to achieve


class RemedySearch:
    """Plans variations of a set of requests, to find those in which `model` fits."""

    def __init__(self, model: ModelCandidates, requests: Sequence[ModelRequest]) -> None:
        self._model = model
        self._requests = requests
        self._wanted_context = model.context_up_to(model.shape.context)

    def find_remedies(self) -> Iterator[Message]:
        """Yields the remedies that work, starting with the least disruptive."""
        yield from self._try_lower_settings()
        yield from self._try_missing_engines()
        yield from self._try_other_engines()
        yield from self._try_smaller_weights()
        yield from self._try_more_gpus()
        if self._model.has_gpus:
            yield from self._try_offloading()
            context = self._plan(
                devices=("cpu",), backend=None, spread=False, pipeline_parallel=None
            )
            yield from self._suggest("use_cpu", "Use --device cpu, which is far slower", context)
        if self._model.config.devices or self._model.config.excluded:
            context = self._plan(devices=(), excluded=(), spread=False)
            yield from self._suggest("any_device", "Let Berth choose the devices", context)

    def _try_lower_settings(self) -> Iterator[Message]:
        model, config = self._model, self._model.config
        if model.fixed_context:
            context = self._plan(context=None, own_context=False)
            if context and context < self._wanted_context:
                yield Message("shorter_context", f"Use --context {context} to shorten the context.")

        def fits(option: str, value: Any) -> bool:
            return bool(self._plan(MIN_CONTEXT, **{option: value}))

        minimums = {"replicas": 1, "concurrency": 1, "kv_tokens": model.context_up_to(MIN_CONTEXT)}
        for option, minimum in (minimums | {"saved_states": 0}).items():
            current = getattr(config, option) or 0
            value: Any = find_largest(minimum, current - 1, partial(fits, option))
            if value is not None:
                text = f"Use --{option.replace('_', '-')} {value} in place of {current}"
                yield from self._suggest(f"lower_{option}", text, self._plan(**{option: value}))
        needed_tokens = minimums["kv_tokens"] * (config.concurrency or 1)
        if config.kv_tokens and config.kv_tokens < needed_tokens:
            context = self._plan(kv_tokens=None)
            yield from self._suggest("automatic_kv_tokens", "Leave out --kv-tokens", context)
        if (config.tensor_parallel or config.pipeline_parallel) and not config.spread:
            context = self._plan(tensor_parallel=None, pipeline_parallel=None)
            text = "Leave out --tensor-parallel and --pipeline-parallel"
            yield from self._suggest("automatic_parallelism", text, context)
        if config.precision:
            text = f"Leave out --precision {config.precision}"
            yield from self._suggest("lower_precision", text, self._plan(precision=None))
        for precision in () if model.has_gpus else model.estimator.small_precisions:
            text = f"Use --precision {precision}, which is less accurate"
            yield from self._suggest("lower_precision", text, self._plan(precision=precision))
        if model.estimator.can_use_int8_kv():
            text = "Use --kv-precision int8 for an 8-bit KV cache"
            yield from self._suggest("quantized_kv_cache", text, self._plan(kv_precision="int8"))
        if flags := model.estimator.quantized_kv_flags:
            text = f"Use --engine-args '{flags}' for an 8-bit KV cache"
            yield from self._suggest("quantized_kv_cache", text, self._plan_with_flags(flags))

    def _try_missing_engines(self) -> Iterator[Message]:
        """Finds engines that would reach more devices, or use them better, if installed."""
        machine = self._model.machine
        devices = [*machine.inventory.devices, cpu_as_device(machine.inventory.cpu)]
        for engine in machine.adapters.values():
            unreached = {d.backend: d for d in devices if not reaches(engine, machine, d)}
            assumed = engine.finder.assume(machine.inventory) if unreached else []
            for backend, device in unreached.items():
                builds = [each for each in assumed if backend in each.backends_for(device)]
                if build := min(builds, key=lambda each: len(each.backends), default=None):
                    context = self._plan(
                        machine=replace(machine, installs=[*machine.installs, build])
                    )
                    text = engine.finder.install_advice(backend)
                    yield from self._suggest("install_engine", text, context)

    def _try_other_engines(self) -> Iterator[Message]:
        """Another engine may split the model, or keep quantized weights at their stored size."""
        model = self._model
        if model.shape.format != "gguf" and not (model.shape.quantization or model.config.engine):
            return
        for name in sorted(model.machine.adapters.keys() - {model.engine.name}):
            text = f"Use --engine {name}"
            yield from self._suggest("other_engine", text, self._plan(engine=name))

    def _try_smaller_weights(self) -> Iterator[Message]:
        shape, context = self._model.shape, self._model.context_up_to(_USEFUL_CONTEXT)
        checkpoint = self._model.request.checkpoint

        def fits(percent: int) -> bool:
            smaller = replace(checkpoint, shape=shape.scale_weights(percent / 100))
            return bool(self._plan(context, smaller))

        if shape.format == "gguf" and (percent := find_largest(_MIN_WEIGHTS_PERCENT, 99, fits)):
            size = format_size(shape.stored_bytes * percent / 100)
            text = f"Use a more heavily quantized GGUF file, of less than {size}"
            yield from self._suggest("quantized_weights", text, context)
        for scheme, quantized in self._model.estimator.quantized_variants():
            text = f"Use a checkpoint quantized to {scheme}"
            yield from self._suggest("quantized_weights", text, self._plan(checkpoint=quantized))

    def _try_offloading(self) -> Iterator[Message]:
        """Finds the engine flags that offload the least to the CPU and still fit."""
        options = self._model.estimator.offload_options()
        context = self._model.context_up_to(_USEFUL_CONTEXT)
        plan = partial(self._plan_with_flags, context=context)
        index = find_largest(0, len(options) - 1, lambda index: bool(plan(options[index])))
        if index is not None:
            flags = f"--engine-args '{options[index]}' --context {context}"
            yield Message("offload", f"Use {flags} to run part of the model, slowly, on the CPU.")

    def _try_more_gpus(self) -> Iterator[Message]:
        """Finds the fewest extra GPUs for any context, and then for the wanted context."""
        model = self._model
        gpus = [d for tier in model.tiers for d in tier if not d.shared_memory and not d.is_slice]
        if not gpus or model.config.spread:
            return
        gpu = max(gpus, key=lambda device: device.memory_bytes)

        def fits_with_fewer(context: int, fewer: int) -> bool:
            machine = _add_gpus(model.machine, gpu, _MAX_EXTRA_GPUS - fewer)
            return bool(self._plan(context, machine=machine))

        min_count = 1
        for context in dict.fromkeys([model.context_up_to(MIN_CONTEXT), self._wanted_context]):
            fewer = find_largest(0, _MAX_EXTRA_GPUS - min_count, partial(fits_with_fewer, context))
            if fewer is None:
                return
            count = _MAX_EXTRA_GPUS - fewer
            longest = self._plan(machine=_add_gpus(model.machine, gpu, count))
            text = f"Add {pluralize(count, 'more GPU')} like the {gpu.name}"
            yield from self._suggest("more_gpus", text, longest)
            if longest == self._wanted_context:
                return
            min_count = count + 1

    def _suggest(self, code: str, text: str, context: int | None) -> Iterator[Message]:
        """Yields the remedy if it worked, and mentions its context if that is a shortened one."""
        if context and context < self._wanted_context:
            yield Message(code, f"{text}. The context length would be {context:,} tokens.")
        elif context:
            yield Message(code, f"{text}.")

    def _plan_with_flags(self, flags: str, context: int | None = None) -> int | None:
        return self._plan(context, engine_args=self._model.config.engine_args + Flags.parse(flags))

    def _plan(
        self,
        only_context: int | None = None,
        checkpoint: Checkpoint | None = None,
        machine: Machine | None = None,
        **changes: Any,
    ) -> int | None:
        """Plans one variation, and returns the model's context length, or None if it does not fit.

        `changes` are fields of the config. An option applies to all models at once, so it changes
        for every model that has the same value. With `only_context`, no other length is tried.
        """
        original, machine, models = self._model, machine or self._model.machine, {}
        added = machine.inventory.devices[len(original.machine.inventory.devices) :]
        for request in self._requests:
            if request.name == original.name:
                request = replace(request, given_config=original.config)
                if checkpoint:
                    request = replace(request, checkpoint=checkpoint)
            config, own = request.given_config, original.config
            shared = {k: v for k, v in changes.items() if getattr(config, k) == getattr(own, k)}
            if config.devices and added:
                shared["devices"] = (*config.devices, *(device.id for device in added))
            try:
                request = choose_engine_again(request.with_config(**shared), machine)
                models[request.name] = ModelCandidates(request, machine)
            except InputError:
                return None
        model = models[original.name]
        # No remedy may work by moving the model to the CPU without saying so.
        if original.has_gpus and changes.get("devices") != ("cpu",):
            models[model.name] = model.without_cpu()

        def fits(max_context: int) -> bool:
            return not allocate(list(models.values()), max_context).unplaced

        if context := model.fixed_context or only_context:
            return context if fits(only_context or MIN_CONTEXT) else None
        return find_longest_context(self._wanted_context, fits)


def _add_gpus(machine: Machine, gpu: Device, count: int) -> Machine:
    """Returns the machine with `count` more GPUs, which are idle copies of `gpu`."""
    idle = replace(gpu, free_bytes=gpu.memory_bytes, uuid=None, aliases=(), links=Links())
    ids = {n: f"{gpu.backend}:{n}" for n in range(_FIRST_EXTRA_INDEX, _FIRST_EXTRA_INDEX + count)}
    installs = []
    for install in machine.installs:
        # An install that lists the GPU under its own name, such as CUDA0, lists the copies too.
        own = [name for name, device_id in install.device_names.items() if device_id == gpu.id]
        names = {f"{name.rstrip('0123456789')}{n}": ids[n] for name in own for n in ids}
        installs.append(replace(install, device_names={**install.device_names, **names}))
    devices = (*machine.inventory.devices, *(replace(idle, id=each) for each in ids.values()))
    return Machine(replace(machine.inventory, devices=devices), installs, machine.adapters)
