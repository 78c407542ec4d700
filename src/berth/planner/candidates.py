"""A model with its engine chosen, and the devices on which that engine could run it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from berth.config.settings import ENGINE_TITLES, DeploymentConfig, EngineName
from berth.engines.base.memory import CapacityRequest, DeviceBudget, MemoryEstimate, MemoryEstimator
from berth.engines.estimators import SIZERS
from berth.engines.installing import install_advice, torch_advice
from berth.errors import InputError
from berth.hardware.inventory import VENDOR_BACKENDS, Device, Inventory, parse_device_name
from berth.hardware.selectors import DeviceSelection, select_devices
from berth.planner.engine_choice import builtin_cards, first_choice, held_to_the_cpu
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.planner.memory_pool import cpu_as_device, cpu_nodes
from berth.planner.plan import DeviceBackend
from berth.utils.units import GIB

SHORTEST_CONTEXT = 256
SHORT_CONTEXT = 4096
_DESKTOP_BYTES = 2.5 * GIB  # a card that shows a desktop is not busy
_BUSY_SHARE = 0.15
_LIKE_SIZES = 0.9  # a card with ECC on is still like one with it off
_MOST_NAMED = 4


def is_busy(device: Device) -> bool:
    used_bytes = device.memory_bytes - device.free_bytes
    busy = used_bytes > max(_DESKTOP_BYTES, _BUSY_SHARE * device.memory_bytes)
    return busy and not device.shared_memory


def named(devices: Sequence[Device]) -> str:
    more = f" and {len(devices) - _MOST_NAMED} more" if devices[_MOST_NAMED:] else ""
    return ", ".join(device.id for device in devices[:_MOST_NAMED]) + more


class Job:
    def __init__(
        self, request: ModelRequest, inventory: Inventory, builds: Sequence[EngineInstall]
    ) -> None:
        self.name, self.shape, self.searches = request.name, request.shape, request.uses_beam_search
        given = request.config
        selection = _selection(inventory, given)
        self.left_out = dict(selection.excluded)  # device id -> why
        self.warnings: list[str] = []
        self.routes: dict[
            str, list[DeviceBackend]
        ] = {}  # device id -> the ways to it, the best first
        self.sizers: dict[EngineInstall, MemoryEstimator] = {}
        self._fits: dict[object, MemoryEstimate] = {}

        self.engine: EngineName = first_choice(request, builds, selection.devices)
        self._adopt(request, builds, selection)
        has_room = selection.cpu_allowed or builtin_cards(request, builds, selection.devices)
        if not self.routes and not given.engine and self.engine == "vllm" and has_room:
            has_cpu_build = any(b.engine == "vllm" and "cpu" in b.backends for b in builds)
            meant_for_vllm = self.sizers and any(not f.from_file for f in given.engine_args.items)
            meant_for_vllm = meant_for_vllm or (self.sizers and given.ray_options.is_from_ray)
            is_unfit = request.builtin_objection or not all(b.has_kernels for b in builds)
            if not meant_for_vllm and not (is_unfit and has_cpu_build):
                self.engine = "builtin"
                self._adopt(request, builds, selection)
        usable = [device for device in selection.devices if device.id in self.routes]
        cpu_build = next((build for build in self.sizers if "cpu" in build.backends), None)
        # The CPU stands in only where it was named, or where no accelerator can be used.
        on_cpu = selection.cpu_allowed and (not usable or bool(given.devices))
        self._check_reach(request, selection, can_use_cpu=bool(on_cpu and cpu_build))

        if given.spread and usable:
            self._spread_over(usable)
        self.sizer = next(iter(self.sizers.values()))
        self.warnings += self.sizer.warnings
        self.splits = self.sizer.parallel_configs()
        self.needless_splits = set(filter(self.sizer.is_redundant, self.splits))
        self.kinds = _kinds(usable)
        self.tiers = [tuple(usable)] if given.spread and usable else _tiers(usable)
        if on_cpu and cpu_build:
            nodes = cpu_nodes(inventory.cpu)
            wide_enough = all(len(cpus) >= (self.runtime.threads or 0) for cpus in nodes.values())
            self.tiers += [tuple(nodes)] if nodes and wide_enough else []
            self.tiers.append((cpu_as_device(inventory.cpu),))
            for device in [*nodes, cpu_as_device(inventory.cpu)]:
                self.routes[device.id] = [DeviceBackend(cpu_build, "cpu")]
        self._check_context()

    def _adopt(
        self, request: ModelRequest, builds: Sequence[EngineInstall], selection: DeviceSelection
    ) -> None:
        own = [build for build in builds if build.engine == self.engine]
        if self.engine == "builtin":
            own = _builtin_builds(request, own, selection)
        on_cpu = selection.cpu_allowed and any("cpu" in build.backends for build in own)
        routes = _routes(own, selection, request.config.preferred_backend)
        # An engine that is only a first choice has no say in the settings until it has a device.
        is_wanted = request.config.engine or request.config.ray_options.is_from_ray
        if not routes and not (on_cpu and (is_wanted or self.engine != "vllm")):
            own = own if request.builtin_objection and on_cpu else []
        self.runtime: DeploymentConfig = request.config
        if own:
            self.runtime = SIZERS[self.engine].settle(request.config)
        # A build for the CPU alone is better there than one that would wake a GPU.
        own.sort(key=lambda build: len(build.backends))
        self.sizers = {build: SIZERS[self.engine](self.shape, self.runtime, build) for build in own}
        for device in selection.devices:
            objections = {r: self.sizers[r.install].objection(device) for r in routes[device.id]}
            if (
                self.engine != "llamacpp"
                and device.mask_entry is None
                and len(selection.devices) + len(selection.excluded) > 1
            ):
                objections = dict.fromkeys(
                    objections, "its driver gave no number to point an engine at"
                )
            if usable := [route for route, objection in objections.items() if not objection]:
                self.routes[device.id] = usable
                self.left_out.pop(device.id, None)  # by the engine that was tried before
            elif objections:
                self.left_out[device.id] = str(next(iter(objections.values())))

    def _check_reach(
        self, request: ModelRequest, selection: DeviceSelection, can_use_cpu: bool
    ) -> None:
        """Accelerators that go unused for want of an engine are never passed over in silence."""
        wanted: EngineName = "llamacpp" if self.shape.format == "gguf" else "vllm"
        asked = request.config
        only_builtin = asked.engine == "builtin" or bool(asked.executor or self.shape.speech)
        stranded: dict[str, list[Device]] = defaultdict(list)
        for device in selection.devices:
            if device.id in self.routes:
                continue
            backend = selection.backend or device.backend
            needs_torch = f"a PyTorch built for {backend}. {torch_advice(backend)}"
            if self.engine == "builtin" and (option := held_to_the_cpu(request)):
                why = advice = f"{option} is for a CPU"
            elif only_builtin and device.id in self.left_out:
                why = advice = self.left_out[device.id]
            elif only_builtin:
                why = f"the built-in engine has no PyTorch built for {backend}"
                advice = f"the built-in engine needs {needs_torch}"
            elif device.id in self.left_out:
                why = advice = self.left_out[device.id]
                advice += "; llama.cpp may run a GGUF of the model there"
            else:
                why = f"no installed build of {ENGINE_TITLES[wanted]} can use it"
                advice = f"{why}. {install_advice(wanted, backend)}"
                if wanted == "vllm" and not (request.config.engine or request.builtin_objection):
                    advice += f". Or the built-in engine can, with {needs_torch}"
            self.left_out[device.id] = why
            stranded[advice].append(device)
        problems = [f"{named(devices)}: {advice}." for advice, devices in stranded.items()]

        if self.engine == "builtin" and request.builtin_objection:
            lead = f"The built-in engine cannot run {self.name}: {request.builtin_objection}."
            other = f"vLLM may: {install_advice('vllm', 'cpu')}."
            raise InputError("\n".join([lead, *(problems or [other])]))
        if not self.routes and not can_use_cpu:
            if not problems:
                title = ENGINE_TITLES[self.engine]
                advice = install_advice(self.engine, "cpu")
                problems = [f"No installed build of {title} runs on a CPU. {advice}."]
            raise InputError("\n".join([f"{self.name} has no device to run on.", *problems]))
        if not held_to_the_cpu(request):
            loud = "" if self.routes else f"{self.name} RUNS ON THE CPU, though a GPU is here. "
            self.warnings += [loud + problem for problem in problems]

    def _spread_over(self, usable: Sequence[Device]) -> None:
        runtime = self.runtime
        if len(usable) > 1 and not any(self.common_routes(usable)):
            raise InputError(
                f"No one build of llama.cpp reaches all of {named(usable)}. Vulkan's reaches cards "
                f"of any make. {install_advice('llamacpp', 'vulkan')}."
            )
        if runtime.replicas not in (None, 1) or runtime.pipeline_parallel not in (
            None,
            len(usable),
        ):
            raise InputError(
                "--llamacpp-device is one replica over all of its devices. To combine a list with "
                "--replicas or --pipeline-parallel, give it as --device."
            )
        self.runtime = replace(runtime, replicas=1, pipeline_parallel=len(usable))
        self.sizers = {b: type(s)(self.shape, self.runtime, b) for b, s in self.sizers.items()}

    def _check_context(self) -> None:
        flags, own = self.runtime.engine_args, self.shape.context
        # Whisper's window is fixed, so a --context is for the models beside it. Likewise here.
        if self.shape.speech or (self.shape.is_embedding and (self.runtime.context or 0) > own):
            self.runtime = replace(self.runtime, context=None)
        if (self.runtime.context or 0) > own and not flags.find(
            *self.sizer.context_extension_flags
        ):
            raise InputError(
                f"--context {self.runtime.context} is beyond the model's {own} tokens. "
                "Lower it, or give the model a rope scaling that reaches so far."
            )
        if flag := flags.find(*self.sizer.uncounted_flags):
            self.warnings.append(f"What {flag.name} does to memory is not counted in this plan.")

    @property
    def fixed_context(self) -> int | None:
        return self.runtime.context or (
            self.shape.context if self.runtime.own_context or self.shape.speech else None
        )

    def context_under(self, cap: int) -> int:
        return self.fixed_context or min(self.shape.context, cap)

    def common_routes(self, devices: Sequence[Device]) -> list[DeviceBackend]:
        first, *rest = (self.routes[device.id] for device in devices)
        return [route for route in first if all(route in routes for routes in rest)]

    def fit(
        self, route: DeviceBackend, rooms: Sequence[DeviceBudget], demand: CapacityRequest
    ) -> MemoryEstimate:
        """Remembered by what the cards are like, so a thousand cost what one does."""
        likeness = [
            (self.kinds.get(r.device.id), r.device.memory_bytes, r.free_bytes) for r in rooms
        ]
        if (key := (route, demand, *likeness)) not in self._fits:
            self._fits[key] = self.sizers[route.install].estimate(rooms, demand)
        return self._fits[key]


def _builtin_builds(
    request: ModelRequest, own: list[EngineInstall], selection: DeviceSelection
) -> list[EngineInstall]:
    """Only those that may be used, as each has its own say in the settings."""
    backends = {card.backend for card in builtin_cards(request, own, selection.devices)}
    if not backends or (selection.cpu_allowed and request.config.devices):
        backends.add("cpu")
    return [build for build in own if backends.issuperset(build.backends)]


def _selection(inventory: Inventory, runtime: DeploymentConfig) -> DeviceSelection:
    hosting = runtime.ray_options
    if hosting.no_device_message and runtime.devices == hosting.devices:
        try:
            select_devices(inventory, runtime.devices)
        except InputError as error:
            products = dict.fromkeys(device.name for device in inventory.devices)
            here = f" The GPUs here: {', '.join(products)}." if products else ""
            raise InputError(
                "\n".join([hosting.no_device_message + here, *inventory.warnings])
            ) from error
    return select_devices(inventory, runtime.devices, runtime.excluded, runtime.backend)


def _routes(
    builds: Sequence[EngineInstall], selection: DeviceSelection, preferred: str | None
) -> dict[str, list[DeviceBackend]]:
    routes: dict[str, list[DeviceBackend]] = defaultdict(list)
    listed: dict[str, list[DeviceBackend]] = defaultdict(list)
    for build in builds:
        for name, device_id in build.device_names.items():
            listed[device_id].append(DeviceBackend(build, parse_device_name(name)[0]))
    by_driver = [build for build in builds if build.engine != "llamacpp"]

    def rank(route: DeviceBackend) -> tuple[bool, ...]:
        is_named = route.backend in selection.named_backends
        return (
            not is_named,
            route.backend != preferred,
            route.backend not in VENDOR_BACKENDS.values(),
        )

    for device in selection.devices:
        backend = device.backend
        found = listed[device.id] + [
            DeviceBackend(b, backend) for b in by_driver if backend in b.backends
        ]
        if found := [route for route in found if selection.backend in (None, route.backend)]:
            routes[device.id] = sorted(found, key=rank)
    return routes


def _kinds(devices: Sequence[Device]) -> dict[str, int]:
    """Like cards get the same number. The largest get the lowest."""
    firsts: dict[tuple[object, ...], tuple[int, int]] = {}
    kinds = {}
    for index, device in enumerate(sorted(devices, key=lambda device: -device.memory_bytes)):
        product = (device.backend, device.name, device.architecture, device.is_slice)
        key = (*product, device.integrated, device.shared_memory)
        if key not in firsts or device.memory_bytes < _LIKE_SIZES * firsts[key][1]:
            firsts[key] = index, device.memory_bytes
        kinds[device.id] = firsts[key][0]
    return kinds


def _tiers(devices: Sequence[Device]) -> list[tuple[Device, ...]]:
    """The sets of accelerators to try, in turn."""
    discrete = tuple(device for device in devices if not device.integrated)
    idle = tuple(device for device in discrete if not is_busy(device))
    integrated = tuple(device for device in devices if device.integrated)
    return [tier for tier in dict.fromkeys([idle, discrete, integrated, tuple(devices)]) if tier]
