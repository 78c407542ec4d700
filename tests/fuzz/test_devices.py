import contextlib
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from berth.controller.prepare_machine import read_described_machine
from berth.errors import InputError
from berth.hardware import masks
from berth.hardware.ggml_devices import parse_listing
from berth.hardware.selectors import device_backends, select_devices
from tests.fuzz.strategies import spliced_text

MACHINE = read_described_machine("3xRTX-4090+RTX-3090+Strix-Halo", None)[0]
CARDS = [replace(d, uuid=f"GPU-{n}abc{n}def") for n, d in enumerate(MACHINE.devices[:4])]
WORDS = ["cpu", "gpu", "cuda", "ROCm", "vulkan", "amd", "igpu", "discrete", "type:", "4090", *":-."]
MASK_WORDS = ["GPU-", "MIG-", "GPU-1abc", "level_zero:", "gpu", *",;:*!. +"]

selectors = st.lists(spliced_text(WORDS, 3), max_size=3)
backends = st.sampled_from([None, None, "cuda", "vulkan", "cpu"])
VARIABLES = [masks.CUDA, masks.ROCR, masks.HIP, masks.LEVEL_ZERO, masks.ONEAPI]
MASKINGS = [
    lambda environ: masks.apply_cuda_mask(CARDS, CARDS, environ),
    lambda environ: masks.apply_rocm_masks(CARDS, environ),
    lambda environ: masks.apply_intel_masks(CARDS, environ),
]


@given(selectors, selectors, backends)
def test_each_device_is_chosen_or_has_a_reason(include, exclude, backend):
    with contextlib.suppress(InputError):
        found = select_devices(MACHINE, include, exclude, backend)
        ids = [*(device.id for device in found.devices), *found.excluded]
        assert sorted(ids) == sorted(device.id for device in MACHINE.devices)
        assert all(found.excluded.values()) and (found.devices or found.cpu_allowed)
        assert not backend or all(backend in device_backends(device) for device in found.devices)


@given(spliced_text(WORDS, 3))
def test_a_selector_excludes_what_it_would_include(selector):
    with contextlib.suppress(InputError):
        named, rest = (
            select_devices(MACHINE, [selector]),
            select_devices(MACHINE, exclude=[selector]),
        )
        assert {device.id for device in named.devices} == set(rest.excluded)


@given(st.dictionaries(st.sampled_from(VARIABLES), spliced_text(MASK_WORDS, 6)))
def test_a_mask_neither_loses_nor_doubles_a_card(environ):
    for masking in MASKINGS:
        found = masking(environ)
        assert sorted(device.id for device in found) == [card.id for card in CARDS]
        assert all(d.hidden_by.startswith(tuple(environ)) for d in found if d.hidden_by)


@given(st.lists(st.integers(0, 3), unique=True), st.sampled_from(["", ",-1,0", ",9,1", ",x"]))
def test_cuda_shows_the_entries_before_the_first_bad_one(numbers, rest):
    found = MASKINGS[0]({masks.CUDA: ",".join(map(str, numbers)) + rest})
    assert [device for device in found if not device.hidden_by] == [CARDS[n] for n in numbers]


@given(st.permutations(range(4)), st.lists(st.integers(0, 3), unique=True, min_size=1))
def test_a_child_sees_just_the_cards_that_it_is_given(inherited, picked):
    environ = {masks.ROCR: ",".join(map(str, inherited))}
    found = [replace(d, id=d.id.replace("cuda", "rocm")) for d in MASKINGS[1](environ)]
    given = [found[index] for index in picked]
    seen = MASKINGS[1](environ | masks.make_child_env(given))
    assert [d.uuid for d in seen if not d.hidden_by] == [device.uuid for device in given]


LISTING_WORDS = ["\n  Vulkan0: ", "\n- CUDA", ": ", " (", " MiB, ", " MiB free)", "9" * 5000, "\r"]
products = st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1).map(str.strip)
cards = st.lists(st.tuples(products, st.integers(1, 2**20), st.integers(0, 2**20)), max_size=4)


@given(
    cards, spliced_text(["ggml_vulkan: ", "warning", "\n", " MiB"]), st.sampled_from(["\n", "\r\n"])
)
def test_a_listing_is_read_through_any_noise(cards, noise, ending):
    lines = [f"  Vulkan{n}: {c[0]} ({c[1]} MiB, {c[2]} MiB free)" for n, c in enumerate(cards)]
    found = parse_listing(ending.join([noise, "Available devices:", *lines, noise]))
    assert [(f.product, f.memory_bytes >> 20, f.free_bytes >> 20) for f in found] == [
        (product, total, min(total, free)) for product, total, free in cards
    ]


@given(spliced_text(LISTING_WORDS), spliced_text(LISTING_WORDS, 2))
def test_any_listing_is_read(text, size):
    found = parse_listing(f"{text}\n  CUDA0: A ({size} MiB, 1 MiB free)")
    assert all(0 <= entry.free_bytes <= entry.memory_bytes for entry in found)
