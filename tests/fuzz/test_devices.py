"""Device selectors, visibility masks and llama.cpp's device listing, under arbitrary text."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from berth.errors import InputError
from berth.hardware import masks
from berth.hardware.ggml_devices import parse_listing
from berth.hardware.selectors import device_backends, select_devices
from tests.fuzz.strategies import spliced_text
from tests.support.drivers import make_mixed_machine

MACHINE = make_mixed_machine()
CARDS = [replace(d, uuid=f"GPU-{n}abc{n}def") for n, d in enumerate(MACHINE.devices[:4])]
WORDS = ["cpu", "gpu", "cuda", "ROCm", "vulkan", "amd", "igpu", "discrete", "type:", "4090", *":-."]
MASK_WORDS = ["GPU-", "MIG-", "GPU-1abc", "level_zero:", "gpu", *",;:*!. +"]

selectors = st.lists(spliced_text(WORDS, 3), max_size=3)
backends = st.sampled_from([None, None, "cuda", "vulkan", "cpu"])
VARIABLES = [masks.CUDA, masks.ROCR, masks.HIP, masks.LEVEL_ZERO, masks.ONEAPI]
MASK_FUNCTIONS = [
    lambda environ: masks.apply_cuda_mask(CARDS, CARDS, environ),
    lambda environ: masks.apply_rocm_masks(CARDS, environ),
    lambda environ: masks.apply_intel_masks(CARDS, environ),
]


VALID_SELECTORS = {
    "gpu": {"cuda:0", "cuda:1", "cuda:2", "cuda:3", "rocm:0"},
    "4090": {"cuda:0", "cuda:1", "cuda:2"},
    "cuda:2-3": {"cuda:2", "cuda:3"},
    "Vulkan1": {"cuda:1"},
    "igpu": {"rocm:0"},
}
valid_selectors = st.lists(st.sampled_from(list(VALID_SELECTORS)), max_size=3)


@given(valid_selectors, valid_selectors)
def test_valid_selectors_give_the_included_devices_less_the_excluded(include, exclude):
    included, excluded = (set().union(*map(VALID_SELECTORS.get, x)) for x in (include, exclude))
    selection = select_devices(MACHINE, ["cpu", *include], exclude)
    assert {device.id for device in selection.devices} == included - excluded
    assert set(selection.excluded) == VALID_SELECTORS["gpu"] - (included - excluded)


@given(selectors, selectors, backends)
def test_each_device_is_chosen_or_has_a_reason(include, exclude, backend):
    try:
        selection = select_devices(MACHINE, include, exclude, backend)
    except InputError as error:
        assert error.code and (include or exclude)
        return
    ids = [*(device.id for device in selection.devices), *selection.excluded]
    assert sorted(ids) == sorted(device.id for device in MACHINE.devices)
    assert all(selection.excluded.values()) and (selection.devices or selection.cpu_allowed)
    assert not backend or all(backend in device_backends(device) for device in selection.devices)


@given(spliced_text(WORDS, 3) | st.sampled_from(list(VALID_SELECTORS)))
def test_a_selector_excludes_what_it_would_include(selector):
    try:
        included = select_devices(MACHINE, [selector]).devices
    except InputError:
        assert selector not in VALID_SELECTORS
        return
    excluded = select_devices(MACHINE, exclude=[selector]).excluded
    assert {device.id for device in included} == set(excluded)


@given(st.dictionaries(st.sampled_from(VARIABLES), spliced_text(MASK_WORDS, 6)))
def test_a_mask_neither_loses_nor_duplicates_a_gpu(environ):
    for apply_mask in MASK_FUNCTIONS:
        found = apply_mask(environ)
        assert sorted(device.id for device in found) == [card.id for card in CARDS]
        assert all(d.hidden_by.startswith(tuple(environ)) for d in found if d.hidden_by)


@given(st.lists(st.integers(0, 3), unique=True), st.sampled_from(["", ",-1,0", ",9,1", ",x"]))
def test_cuda_shows_the_entries_before_the_first_bad_one(numbers, rest):
    found = MASK_FUNCTIONS[0]({masks.CUDA: ",".join(map(str, numbers)) + rest})
    assert [device for device in found if not device.hidden_by] == [CARDS[n] for n in numbers]


@given(st.permutations(range(4)), st.lists(st.integers(0, 3), unique=True, min_size=1))
def test_a_child_sees_just_the_cards_that_it_is_given(inherited, picked):
    environ = {masks.ROCR: ",".join(map(str, inherited))}
    found = [replace(d, id=d.id.replace("cuda", "rocm")) for d in MASK_FUNCTIONS[1](environ)]
    granted = [found[index] for index in picked]
    seen = MASK_FUNCTIONS[1](environ | masks.make_child_env(granted))
    assert [d.uuid for d in seen if not d.hidden_by] == [device.uuid for device in granted]


LISTING_WORDS = ["\n  Vulkan0: ", "\n- CUDA", ": ", " (", " MiB, ", " MiB free)", "9" * 5000, "\r"]
products = st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1).map(str.strip)
cards = st.lists(st.tuples(products, st.integers(1, 2**20), st.integers(0, 2**20)), max_size=4)


@given(
    cards, spliced_text(["ggml_vulkan: ", "warning", "\n", " MiB"]), st.sampled_from(["\n", "\r\n"])
)
def test_a_listing_is_read_through_any_noise(cards, noise, ending):
    lines = [f"  Vulkan{n}: {c[0]} ({c[1]} MiB, {c[2]} MiB free)" for n, c in enumerate(cards)]
    found = parse_listing(ending.join([noise, "Available devices:", *lines, noise]))
    assert [(f.name, f.memory_bytes >> 20, f.free_bytes >> 20) for f in found] == [
        (product, total, min(total, free)) for product, total, free in cards
    ]


@given(spliced_text(LISTING_WORDS), spliced_text(LISTING_WORDS, 2))
def test_a_valid_line_is_read_after_any_malformed_ones(text, size):
    valid = "  ROCm7: B (2 MiB, 1 MiB free)"
    found = parse_listing(f"{text}\n  CUDA0: A ({size} MiB, 1 MiB free)\n{valid}")
    assert (found[-1].id, found[-1].memory_bytes) == ("ROCm7", 2 * 2**20)
    assert all(0 <= entry.free_bytes <= entry.memory_bytes for entry in found)
