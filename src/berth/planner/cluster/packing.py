"""How many replicas a cluster holds, and with how many threads. Ray then chooses their nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from berth.hardware.inventory import Device
from berth.planner.cluster.nodes import Node, Offer, Offers
from berth.planner.cores import MOST_FEEDING_THREADS
from berth.planner.inputs import ModelRequest
from berth.planner.memory_pool import host_bytes_for
from berth.utils.units import ceil_div

_ENOUGH_OF_THE_CORES = 0.75


@dataclass(frozen=True)
class Spot:
    """One replica's part of the cluster."""

    offer: Offer
    threads: int
    memory_bytes: int  # of each node's host
    cards: tuple[tuple[Node, tuple[Device, ...]], ...]


@dataclass(frozen=True, eq=False)
class Want:
    request: ModelRequest
    found: Offers

    @property
    def least(self) -> int:
        """Room for one is planned even where it may scale to none."""
        runtime = self.request.config
        return runtime.replicas or runtime.min_replicas or 1

    @property
    def most(self) -> int | None:
        return self.request.config.replicas or self.request.config.max_replicas


@dataclass
class Packing:
    spots: dict[Want, list[Spot]] = field(default_factory=lambda: defaultdict(list))
    taken: Counter[tuple[Node, str]] = field(default_factory=Counter)  # by Ray's names
    unplaced: Want | None = None

    def copy(self) -> "Packing":
        spots = defaultdict(list, {want: list(spots) for want, spots in self.spots.items()})
        return replace(self, spots=spots, taken=self.taken.copy())


def pack(wants: Sequence[Want]) -> Packing:
    on_cpus = [want for want in wants if not want.found.offers[0].gpus]
    on_gpus = sorted((w for w in wants if w not in on_cpus), key=lambda w: -w.found.offers[0].gpus)
    packing = _Packer(Packing(), leaves_cores=bool(on_cpus)).place(on_gpus)
    return packing if packing.unplaced or not on_cpus else _pack_cpus(on_cpus, packing)


def _pack_cpus(wants: Sequence[Want], before: Packing) -> Packing:
    """Replicas all get the same threads, so that Ray can put any of them in any other's place.

    It is the most that leaves room for every replica, and idles few cores of those that fill.
    """
    nodes = {node for want in wants for offer in want.found.offers for node in offer.nodes}
    cores = [max(0, node.inventory.cpu.cores - before.taken[node, "CPU"]) for node in nodes]
    fills = any(want.most is None for want in wants)
    best: tuple[int, Packing] | None = None
    for threads in [*range(max(cores), 0, -1), None]:
        # Last, by Ray's count of CPUs, in which a core's two threads are two.
        packer = _Packer(before.copy(), threads or 1, by_cores=threads is not None)
        if (packing := packer.place(wants)).unplaced:
            continue
        lacking = sum((want.most or 0) - len(packing.spots[want]) for want in wants if want.most)
        used = sum(spot.threads for want in wants for spot in packing.spots[want])
        if not lacking and (not fills or used >= _ENOUGH_OF_THE_CORES * sum(cores)):
            return packing
        # Where no size reaches max_replicas the largest stays, as the cluster may grow.
        if not best or (0 if lacking else used) > best[0]:
            best = 0 if lacking else used, packing
    return best[1] if best else packing


class _Packer:
    def __init__(
        self, packing: Packing, threads: int = 1, by_cores: bool = False, leaves_cores: bool = False
    ) -> None:
        self._packing = packing
        self._threads = threads
        self._by_cores = by_cores
        self._leaves_cores = leaves_cores  # to models on the CPU
        self._full: Counter[Offer] = Counter()  # how many of its first nodes have no room for it

    def place(self, wants: Sequence[Want]) -> Packing:
        """Each one's least, then up to each one's most, then the rest to those with the fewest."""
        spots = self._packing.spots
        for want in wants:
            if not all(self._add(want) for _ in range(want.least)):
                return replace(self._packing, unplaced=want)
        for bounded in (True, False):
            active = [want for want in wants if bool(want.most) == bounded]
            while active:
                want = min(active, key=lambda w: len(spots[w]) * (spots[w][0].offer.gpus or 1))
                if len(spots[want]) == want.most or not self._add(want):
                    active.remove(want)
        return self._packing

    def _add(self, want: Want) -> bool:
        offers, spots = want.found.offers, self._packing.spots[want]
        if want.request.config.max_replicas and offers[0].gpus:
            # Ray scales each deployment by its own load, so one that is empty would stay so.
            roomiest = max(offers, key=lambda o: len(o.nodes) * _gpus(o.nodes[0]) // o.gpus)
            offers = (spots[0].offer,) if spots else (roomiest, *offers)
        for offer in offers:
            if spot := self._take(want, offer):
                spots.append(spot)
                return True
        return False

    def _take(self, want: Want, offer: Offer) -> Spot | None:
        runtime, first, taken = want.request.config, offer.nodes[0], self._packing.taken
        cpus, gpus = int(first.resources.get("CPU", 0)), ceil_div(offer.gpus, offer.span)
        threads = runtime.threads or self._threads
        if gpus and not runtime.threads:
            fair = first.inventory.cpu.cores * gpus // _gpus(first) // (1 + self._leaves_cores)
            threads = max(1, min(fair, MOST_FEEDING_THREADS)) * offer.span
        own_cpus = min(ceil_div(threads, offer.span), cpus) if gpus else threads
        share = gpus / _gpus(first) if gpus else own_cpus / max(cpus, 1)
        least_bytes = host_bytes_for(offer.seat.host_bytes)
        memory_bytes = max(least_bytes, int(min(share, 1) * first.inventory.cpu.free_bytes))
        needs = {
            "CPU": own_cpus,
            "GPU": gpus,
            **runtime.ray_options.resources,
            "memory": least_bytes,
        }

        def has_room(node: Node) -> bool:
            room = {**node.resources, "GPU": _gpus(node), "memory": node.inventory.cpu.free_bytes}
            if self._by_cores:
                room["CPU"] = min(room.get("CPU", 0), node.inventory.cpu.cores)
            return all(taken[node, name] + n <= room.get(name, 0) for name, n in needs.items())

        while self._full[offer] < len(offer.nodes) and not has_room(offer.nodes[self._full[offer]]):
            self._full[offer] += 1
        roomy = filter(has_room, offer.nodes[self._full[offer] :])
        chosen = [node for node, _ in zip(roomy, range(offer.span), strict=False)]
        if len(chosen) < offer.span:
            return None
        cards, left = [], offer.gpus
        for node in chosen:
            start = taken[node, "GPU"]
            cards.append((node, node.inventory.devices[start : start + min(gpus, left)]))
            left -= gpus
            taken.update({(node, name): amount for name, amount in needs.items()})
        return Spot(offer, threads, memory_bytes, tuple(cards))


def _gpus(node: Node) -> int:
    return len(node.inventory.devices)
