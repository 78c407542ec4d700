"""What would make a model fit. Every remedy is planned before it is offered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from berth.checkpoints.quantization import AWQ, FP8
from berth.checkpoints.shape import ModelShape
from berth.config.flags import Flags
from berth.engines.base.memory import find_largest
from berth.errors import InputError
from berth.hardware.inventory import Device, Inventory, Links
from berth.planner.allocation import longest_context, seat_under
from berth.planner.candidates import SHORTEST_CONTEXT, Job
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.utils.units import format_size, pluralize

_MOST_MORE_CARDS = 63
_USEFUL_CONTEXT = 16384


class Trials:
    def __init__(
        self,
        job: Job,
        requests: Sequence[ModelRequest],
        inventory: Inventory,
        builds: Sequence[EngineInstall],
    ) -> None:
        self._job = job
        self._requests = [
            replace(r, config=job.runtime) if r.name == job.name else r for r in requests
        ]
        self._inventory = inventory
        self._builds = builds
        self._wanted = job.context_under(job.shape.context)
        self._has_gpus = job.tiers[0][0].backend != "cpu"

    def _reach(
        self,
        *,
        only: int | None = None,
        shape: ModelShape | None = None,
        more: tuple[Device, int] | None = None,
        **settings: Any,
    ) -> int | None:
        """The context that it would get, or whether it would get `only`.

        An option is given for all models at once, so it changes for all that share its value.
        """
        job = self._job
        inventory, builds, added = self._inventory, self._builds, list[str]()
        if more:
            inventory, builds, added = self._enlarged(*more)
        jobs = []
        for request in self._requests:
            runtime = request.config
            changes = {
                k: v for k, v in settings.items() if getattr(runtime, k) == getattr(job.runtime, k)
            }
            runtime = replace(runtime, **changes)
            runtime = replace(runtime, devices=runtime.devices and (*runtime.devices, *added))
            own_shape = shape if shape and request.name == job.name else request.shape
            try:
                jobs.append(
                    Job(replace(request, config=runtime, shape=own_shape), inventory, builds)
                )
            except InputError:
                return None
        changed = next(each for each in jobs if each.name == job.name)
        if self._has_gpus and settings.get("devices") != ("cpu",):
            changed.tiers = [tier for tier in changed.tiers if tier[0].backend != "cpu"]

        def holds(cap: int) -> bool:
            return not seat_under(jobs, inventory, cap).unseated

        if only or changed.fixed_context:
            return (changed.fixed_context or only) if holds(only or SHORTEST_CONTEXT) else None
        return longest_context(self._wanted, holds)

    def _offer(self, remedy: str, context: int | None) -> Iterator[str]:
        if context:
            yield remedy + (
                f", with a context of {context:,} tokens" if context < self._wanted else ""
            )

    def remedies(self) -> Iterator[str]:
        yield from self._other_settings()
        yield from self._smaller_weights()
        yield from self._more_cards()
        runtime = self._job.runtime
        if self._has_gpus:
            yield from self._offloading()
            on_cpu = self._reach(
                devices=("cpu",), backend=None, spread=False, pipeline_parallel=None
            )
            yield from self._offer("--device cpu, which is far slower", on_cpu)
        if runtime.devices or runtime.excluded:
            anywhere = self._reach(devices=(), excluded=(), spread=False)
            yield from self._offer("letting Berth choose the devices", anywhere)

    def _other_settings(self) -> Iterator[str]:
        job, runtime = self._job, self._job.runtime
        context = job.fixed_context and self._reach(context=None, own_context=False)
        if context and context < self._wanted:
            yield f"a shorter context: --context {context}"
        for name in ("replicas", "concurrency", "kv_tokens"):
            least = job.context_under(SHORTEST_CONTEXT) if name == "kv_tokens" else 1

            def holds(count: int, name: str = name) -> bool:
                fewer: dict[str, Any] = {name: count}
                return bool(self._reach(only=SHORTEST_CONTEXT, **fewer))

            if count := find_largest(least, (getattr(runtime, name) or 0) - 1, holds):
                fewer: dict[str, Any] = {name: count}
                yield from self._offer(f"--{name.replace('_', '-')} {count}", self._reach(**fewer))
        if (runtime.tensor_parallel or runtime.pipeline_parallel) and not runtime.spread:
            free = self._reach(tensor_parallel=None, pipeline_parallel=None)
            yield from self._offer("leaving out --tensor-parallel and --pipeline-parallel", free)
        if runtime.precision == "float32":
            yield from self._offer("leaving out --precision float32", self._reach(precision=None))
        if flags := job.sizer.quantized_kv_flags:
            yield from self._offer(f"an 8-bit cache: --engine-args '{flags}'", self._with(flags))

    def _with(self, flags: str, only: int | None = None) -> int | None:
        return self._reach(
            only=only, engine_args=self._job.runtime.engine_args + Flags.parse(flags)
        )

    def _smaller_weights(self) -> Iterator[str]:
        shape, context = self._job.shape, self._job.context_under(_USEFUL_CONTEXT)

        def holds(percent: int) -> bool:
            return bool(self._reach(only=context, shape=shape.scale_weights(percent / 100)))

        if shape.format == "gguf" and (percent := find_largest(15, 99, holds)):
            size = format_size(shape.stored_bytes * percent / 100)
            yield from self._offer(f"a more tightly quantised GGUF, of under {size}", context)
        elif self._job.engine == "vllm":
            for scheme, words in ((FP8, "FP8"), (AWQ, "4-bit AWQ or GPTQ")):
                if scheme.bits < 0.9 * (shape.quantization.bits if shape.quantization else 16):
                    reach = self._reach(shape=replace(shape, quantization=scheme))
                    yield from self._offer(f"a checkpoint quantised to {words}", reach)

    def _offloading(self) -> Iterator[str]:
        choices, context = (
            self._job.sizer.offload_options(),
            self._job.context_under(_USEFUL_CONTEXT),
        )
        best = find_largest(
            0, len(choices) - 1, lambda i: bool(self._with(choices[i], only=context))
        )
        if best is not None:
            flags = f"--engine-args '{choices[best]}' --context {context}"
            yield f"keeping part of it on the CPU, which is slower: {flags}"

    def _more_cards(self) -> Iterator[str]:
        job = self._job
        cards = [d for tier in job.tiers for d in tier if not d.shared_memory and not d.is_slice]
        if not cards or job.runtime.spread:
            return
        card = max(cards, key=lambda device: device.memory_bytes)
        fewest = 1
        for context in dict.fromkeys([job.context_under(SHORTEST_CONTEXT), self._wanted]):

            def holds(spare: int, context: int = context) -> bool:
                return bool(self._reach(only=context, more=(card, _MOST_MORE_CARDS - spare)))

            if (spare := find_largest(0, _MOST_MORE_CARDS - fewest, holds)) is None:
                return
            count = _MOST_MORE_CARDS - spare
            reach = self._reach(more=(card, count))
            yield from self._offer(f"{pluralize(count, 'more card')} like {card.name}", reach)
            if reach == self._wanted:
                return
            fewest = count + 1

    def _enlarged(
        self, card: Device, count: int
    ) -> tuple[Inventory, list[EngineInstall], list[str]]:
        numbers = range(100_000, 100_000 + count)
        blank = replace(card, free_bytes=card.memory_bytes, uuid=None, aliases=(), links=Links())
        added = [replace(blank, id=f"{card.backend}:{number}") for number in numbers]
        builds = []
        for build in self._builds:
            own = [name for name, device_id in build.device_names.items() if device_id == card.id]
            names = {
                f"{name.rstrip('0123456789')}{number}": device.id
                for name in own
                for number, device in zip(numbers, added, strict=True)
            }
            builds.append(replace(build, device_names={**build.device_names, **names}))
        inventory = replace(self._inventory, devices=(*self._inventory.devices, *added))
        return inventory, builds, [device.id for device in added]
