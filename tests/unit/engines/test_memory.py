"""Each engine's memory estimates, against sizes that can be worked out on paper."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.engines.base import ParallelConfig, find_largest
from berth.engines.base.memory import partition_layers
from berth.engines.vllm import versions
from berth.errors import InputError
from berth.protocol.engine_limits import BLOCK_SIZE, MAX_NUM_SEQS
from berth.utils.units import GIB, MIB
from tests.support.adapters import CPU, estimate, gpu, make_config
from tests.support.shapes import LLAMA_8B

LLAMA_PARAMS, LLAMA_NORMS = 8_030_261_248, 65 * 4096
LLAMA_INPUTS = 32 * (3 * 4096 + 14336) + 2 * 4096  # of all its layers, the embedding and the head
LLAMA_KV_VALUES = 32 * 2 * 8 * 128  # For each token: layers, key and value, KV heads, head size.


@pytest.mark.parametrize(
    ("device", "precision", "param_bytes", "value_bytes"),
    [(CPU, "int8", 33 / 32, 2), (CPU, "float32", 4, 4), (gpu(), "bfloat16", 2, 2)],
)
def test_builtin_sizes_follow_the_precision(llama, device, precision, param_bytes, value_bytes):
    result = estimate("builtin", llama, [device], make_config(precision=precision), context=1000)
    (usage,) = result.device_memory
    assert result.kv_tokens % BLOCK_SIZE == 0 and 0 <= result.kv_tokens - 1000 < BLOCK_SIZE
    norm_bytes = 4 if device is CPU else param_bytes
    scale_bytes = 4 * LLAMA_INPUTS if precision == "int8" else 0
    matrix_bytes = (LLAMA_PARAMS - LLAMA_NORMS) * param_bytes + scale_bytes
    assert usage.weights_bytes == matrix_bytes + LLAMA_NORMS * norm_bytes
    assert usage.kv_bytes == result.kv_tokens * LLAMA_KV_VALUES * value_bytes
    assert result.max_num_seqs == MAX_NUM_SEQS


def test_builtin_cpu_kernels_pad_each_cached_head(open_config):
    checkpoint = open_config(LLAMA_8B | {"head_dim": 72})
    on_cpu, on_gpu = (estimate("builtin", checkpoint, [d]).device_memory[0] for d in (CPU, gpu()))
    assert on_cpu.kv_bytes * 72 == on_gpu.kv_bytes * 80


def test_builtin_speech_holds_cross_attention_for_each_window(whisper):
    result = estimate("builtin", whisper, [gpu()], context=448, contexts=3)
    cross_kv_bytes = 32 * 2 * 1500 * 1280 * 2
    assert (result.flags.count("--windows"), result.kv_tokens) == (3, 3 * 5 * 448)
    assert result.device_memory[0].kv_bytes > 3 * cross_kv_bytes


def test_builtin_honors_a_files_dtype_and_warns_of_the_rest(llama):
    config = make_config("--dtype half --seed 1", from_file=True)
    precisions = [
        estimate("builtin", llama, [d], config).flags.text("--precision") for d in (CPU, gpu())
    ]
    assert precisions == ["float32", "float16"]


@pytest.mark.parametrize(
    ("engine", "model", "options", "code"),
    [
        ("builtin", "llama", {"engine_args": "--seed 1"}, "unsupported_option"),
        ("builtin", "llama", {"precision": "int8"}, "unsupported_option"),
        ("builtin", "llama", {"kv_tokens": 16, "context": 32}, "conflicting_options"),
        ("builtin", "whisper", {"kv_tokens": 16}, "conflicting_options"),
        ("vllm", "llama", {"kv_tokens": 16}, "unsupported_option"),
        ("vllm", "llama", {"engine_args": "-q awq"}, "unsupported_option"),
        (
            "vllm",
            "llama",
            {"engine_args": "--dtype half", "precision": "float32"},
            "conflicting_options",
        ),
        ("llamacpp", "gguf", {"precision": "float16"}, "unsupported_option"),
        ("llamacpp", "gguf", {"engine_args": "-ts 0,0"}, "invalid_engine_flags"),
    ],
)
def test_settings_that_an_engine_cannot_take_are_refused(request, engine, model, options, code):
    with pytest.raises(InputError) as error:
        estimate(engine, request.getfixturevalue(model), [gpu()], make_config(**options))
    assert error.value.code == code


def test_vllm_tensor_parallelism_halves_the_weights_and_each_tokens_kv(llama):
    result = estimate("vllm", llama, [gpu(), gpu(index=1)], parallel=ParallelConfig(2), fill=True)
    for usage in result.device_memory:
        assert usage.weights_bytes == pytest.approx(LLAMA_PARAMS, rel=0.005)
        assert usage.kv_bytes / result.kv_tokens == pytest.approx(LLAMA_KV_VALUES, rel=0.001)


def test_vllm_reports_a_shortfall_on_a_gpu_that_is_too_small(llama):
    assert estimate("vllm", llama, [gpu(16)]).shortfall_bytes > 0
    assert estimate("vllm", llama, [gpu(24)]).shortfall_bytes == 0


def test_a_vllm_older_than_the_oldest_release_is_planned_as_that_release(llama):
    ancient, oldest = (estimate("vllm", llama, [gpu()], version=v) for v in ((0, 2), (0, 7, 0)))
    assert ancient == oldest != estimate("vllm", llama, [gpu()])


def test_the_vllm_version_table_is_in_order():
    releases = [value for name, value in vars(versions).items() if name.isupper()]
    assert (releases[0], releases[-1]) == (versions.V1_ENGINE, versions.LATEST)
    assert all(earlier <= later for earlier, later in pairwise(releases))


@pytest.mark.parametrize(
    ("flags", "contexts", "kv_mib"),
    [("", 1, 640), ("", 3, 1920), ("-np 2", 1, 1280), ("-ctk q8_0 -ctv q8_0", 1, 340)],
)
def test_llamacpp_kv_cache_follows_slots_and_types(gguf, flags, contexts, kv_mib):
    result = estimate("llamacpp", gguf, [gpu()], make_config(flags), contexts=contexts)
    assert result.device_memory[0].kv_bytes == kv_mib * MIB


def test_llamacpp_layers_left_off_the_gpu_count_against_the_host(gguf):
    whole, part = (estimate("llamacpp", gguf, [gpu()], make_config(f)) for f in ("", "-ngl 21"))
    moved_bytes = whole.device_memory[0].total_bytes - part.device_memory[0].total_bytes
    assert part.host_bytes - whole.host_bytes == moved_bytes > 3 * GIB
    assert part.computes_on_host and not whole.computes_on_host


def test_layers_are_partitioned_in_proportion_to_capacity():
    assert partition_layers([10] * 12, [200, 100, 100]) == [6, 3, 3]
    assert partition_layers([10] * 3, [1000, 10, 10]) == [1, 1, 1]


@given(st.integers(0, 40), st.integers(0, 40), st.integers(-1, 41))
def test_find_largest_equals_a_linear_search(low, high, limit):
    expected = max((n for n in range(low, high + 1) if n <= limit), default=None)
    assert find_largest(low, high, lambda n: n <= limit) == expected
