"""Which engine gets a GGUF file or a quantized checkpoint, and what the plan says about it."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from berth.config.serve_config import read_serve_config
from berth.controller import prepare
from berth.engines.builtin.install import KERNELS
from berth.engines.discovery import assume_installs
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.planner.inputs import Machine
from berth.planner.planning import make_plan
from berth.ray.placement import NodeReport, RayNode, place_on_cluster
from tests.support.plans import GIB, codes, flag_value
from tests.support.shapes import AWQ, LLAMA_8B, write_config, write_sparse_gguf
from tests.support.sparse_gguf import write_llama_gguf

LAYERS = 2
NUM_WEIGHTS = LAYERS * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
CPU, SMALL_CPU, GPU = "8 cores+64GB RAM", "8 cores+1GB RAM", "RTX-4090+64GB RAM"
RECIPES = {
    "flags": "engine_args: --temp 0.6",
    "scoped_flags": "engine_args: {llamacpp: --temp 0.6}",
    "vllm_flags": "engine_args: {vllm: --seed 1}",
    "engine": "engine: llamacpp",
    "projector": "mmproj: ./projector.gguf",
    "beams": "sampling: {num_beams: 4}",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Maps a type's name to a GGUF file in it, and the other names to recipes for the Q4_K one."""
    folder = tmp_path_factory.mktemp("models")
    types = ("Q4_K", "Q2_K", "IQ2_XS", "F16")
    paths = {t: write_llama_gguf(folder / f"{t}.gguf", t, layers=LAYERS) for t in types}
    paths["olmo"] = write_llama_gguf(folder / "olmo.gguf", layers=LAYERS, family="olmo")
    paths["awq"] = write_config(folder / "awq", LLAMA_8B | AWQ | {"num_hidden_layers": LAYERS})
    write_sparse_gguf(folder / "projector.gguf", {}, {"mm.0.weight": (32, 32)}, family="clip")
    for name, line in RECIPES.items():
        paths[name] = folder / f"{name}.yaml"
        paths[name].write_text(f"source: ./Q4_K.gguf\n{line}")
    lemonade = {"model_name": "m", "checkpoint": "./Q4_K.gguf"}
    lemonade["recipe_options"] = {"llamacpp_args": "--temp 0.6 -b 512"}
    paths["lemonade"] = folder / "lemonade.json"
    paths["lemonade"].write_text(json.dumps(lemonade))
    return paths


def describe_machine(hardware, lacks=()):
    """`lacks` names the engines, PyTorch and the CPU kernels that are not installed."""
    inventory, installs = assume_installs(load_hardware(hardware))
    if hardware == SMALL_CPU:  # A description cannot give less than 1 GiB.
        inventory = replace(inventory, cpu=replace(inventory.cpu, free_bytes=910 * 2**20))
    installs = [each for each in installs if each.engine not in lacks]
    if "torch" in lacks:
        installs = [each for each in installs if each.engine != "builtin" or "cpu" in each.backends]
    if KERNELS in lacks:
        installs = [replace(each, missing_components=(KERNELS,)) for each in installs]
    return Machine(inventory, installs, ADAPTERS)


@pytest.fixture
def plan_file(files):
    """Plans without building commands, which would probe the chat template in a subprocess."""

    def plan(name, hardware=CPU, lacks=(), **options):
        config = read_serve_config([str(files[name])], (), options)
        machine = describe_machine(hardware, lacks)
        checkpoints = [prepare.resolve_checkpoint(config.recipes[0])]
        (model,) = prepare.configure_models(config, checkpoints, [machine], is_local=False)
        return make_plan([model.request], machine)

    return plan


def locate(plan):
    (model,) = plan.models
    return f"{model.engine} {model.replicas[0].backend}"


@pytest.mark.parametrize(
    ("name", "hardware", "options", "expected", "reason"),
    [
        ("Q4_K", CPU, {}, "builtin cpu", "default for a GGUF file.*--engine llamacpp"),
        ("Q4_K", GPU, {"device": "cpu"}, "builtin cpu", "default for a GGUF file"),
        ("Q4_K", GPU, {}, "llamacpp cuda", "default for a GGUF file on a GPU"),
        ("Q4_K", GPU, {"precision": "stored"}, "llamacpp cuda", "on a GPU"),
        ("Q4_K", GPU, {"executor": "cpu"}, "builtin cpu", "--executor"),
        ("Q4_K", CPU, {"engine": "llamacpp"}, "llamacpp cpu", "you chose it"),
        ("Q4_K", CPU, {"llamacpp": "cpu"}, "llamacpp cpu", "you chose it"),
        ("Q4_K", CPU, {"engine_path": "/opt/llama-server"}, "llamacpp cpu", "--engine-path"),
        ("Q4_K", CPU, {"engine_path": "/opt/vllm"}, "builtin cpu", "default"),
        ("Q4_K", CPU, {"engine_args": "-c 512"}, "llamacpp cpu", "flag -c, from --engine-args"),
        ("Q4_K", CPU, {"engine_args": "-dev none"}, "llamacpp cpu", "flag --device"),
        ("Q4_K", CPU, {"lacks": [KERNELS]}, "llamacpp cpu", "no CPU kernels"),
        ("flags", CPU, {}, "llamacpp cpu", r"flag --temp, from .*flags.yaml:2"),
        ("flags", CPU, {"drop_flags": "temp"}, "builtin cpu", "default"),
        ("scoped_flags", CPU, {}, "llamacpp cpu", "flag --temp"),
        ("vllm_flags", CPU, {}, "builtin cpu", "default"),
        ("engine", CPU, {}, "llamacpp cpu", "you chose it"),
        ("lemonade", CPU, {}, "llamacpp cpu", "you chose it"),
        ("projector", CPU, {}, "llamacpp cpu", "cannot use the projector projector.gguf"),
        ("olmo", CPU, {}, "llamacpp cpu", "cannot run it: its architecture is 'olmo'"),
        ("beams", CPU, {}, "builtin cpu", "beam search"),
        ("beams", GPU, {}, "builtin cuda", "beam search"),
        ("IQ2_XS", CPU, {}, "builtin cpu", "default"),
        ("IQ2_XS", SMALL_CPU, {}, "llamacpp cpu", "memory is short.* 442 MiB .* 120 MiB"),
        ("awq", CPU, {}, "builtin cpu", "nothing more"),
        ("awq", CPU, {"engine_args": "--seed 1"}, "vllm cpu", "cannot take these settings"),
        ("awq", GPU, {}, "vllm cuda", "fastest"),
        ("awq", GPU, {"precision": "stored"}, "vllm cuda", "fastest"),
    ],
)
def test_the_engine_and_its_reason(plan_file, name, hardware, options, expected, reason):
    result = plan_file(name, hardware, **options)
    assert locate(result) == expected and not result.warnings
    assert re.search(reason, result.models[0].reasons[0])


def test_the_builtin_engines_cache_options_never_send_a_file_to_llamacpp(plan_file):
    assert locate(plan_file("IQ2_XS", SMALL_CPU, saved_states=0)) == "builtin cpu"
    with pytest.raises(InputError, match="--kv-tokens 1024 cannot hold one --context of 2048"):
        plan_file("Q4_K", kv_tokens=1024, context=2048)


@pytest.mark.parametrize("variable", ["LLAMA_ARG_CTX_SIZE", "LLAMA_ARG_TOP_K"])
def test_llamacpps_variables_choose_it_only_where_it_is_installed(plan_file, monkeypatch, variable):
    monkeypatch.setenv("LLAMA_ARG_HOST", "0.0.0.0")
    assert locate(plan_file("Q4_K")) == "builtin cpu"
    monkeypatch.setenv(variable, "4096")
    result = plan_file("Q4_K")
    assert locate(result) == "llamacpp cpu" and variable in result.models[0].reasons[0]
    result = plan_file("Q4_K", lacks=["llamacpp"])
    (warning,) = result.warnings
    assert locate(result) == "builtin cpu" and f"ignores {variable}." in warning


@pytest.mark.parametrize(
    ("name", "hardware", "lacks", "expected", "code", "problem"),
    [
        ("projector", CPU, [], "builtin cpu", "engine_drawback", "reads only text"),
        ("Q4_K", GPU, [], "builtin cuda", "engine_drawback", "dequantizes 234 MiB .* 832 MiB"),
        ("Q4_K", GPU, ["torch"], "builtin cpu", "cpu_fallback", "RUNS ON THE CPU"),
        ("Q4_K", "1x2GiB+64GB RAM", [], "builtin cpu", "cpu_fallback", "would need"),
    ],
)
def test_a_model_that_would_do_better_on_llamacpp_runs_without_it(
    plan_file, name, hardware, lacks, expected, code, problem
):
    result = plan_file(name, hardware, ["llamacpp", *lacks])
    (warning,) = result.warnings
    assert (locate(result), warning.code) == (expected, code) and re.search(problem, warning)
    backend = "cpu" if hardware == CPU else "cuda"
    assert ADAPTERS["llamacpp"].finder.install_advice(backend) in warning


@pytest.mark.parametrize("name", ["flags", "scoped_flags", "lemonade"])
def test_a_files_flags_are_ignored_only_on_request(plan_file, name):
    with pytest.raises(InputError, match="without the engine flags, use --engine builtin") as error:
        plan_file(name, lacks=["llamacpp"])
    assert ADAPTERS["llamacpp"].finder.install_advice("cpu") in str(error.value)
    (warning,) = plan_file(name, lacks=["llamacpp"], engine="builtin").warnings
    assert "are for llama.cpp, and do not apply here: --temp" in warning


def test_typed_flags_are_never_ignored(plan_file):
    for options in ({"lacks": ["llamacpp"]}, {"engine": "builtin"}):
        with pytest.raises(InputError) as error:
            plan_file("Q4_K", engine_args="--temp 1", **options)
        assert "--engine builtin" not in str(error.value)


def test_choosing_the_builtin_engine_warns_of_a_projector(plan_file):
    (warning,) = plan_file("projector", engine="builtin").warnings
    assert warning.endswith("Use --engine llamacpp.")


def test_beams_do_not_take_a_quantized_checkpoint_from_vllm(plan, files, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text(f"source: {files['awq']}\n{RECIPES['beams']}")
    assert locate(plan(GPU, recipe)) == "vllm cuda"


@pytest.mark.parametrize(
    ("name", "options", "precision", "bits", "reason"),
    [
        ("Q4_K", {}, "stored", 4.625, "The Q4_K weights keep their stored values"),
        ("F16", {}, "stored", 16, "The F16 weights keep their stored values"),
        ("Q2_K", {}, "stored", 5.125, "Q2_K in wider codes.* 267 MiB in place of 137 MiB"),
        ("IQ2_XS", {}, "stored", 8.5, "IQ2_XS.* widened to int8.* 442 MiB in place of 120 MiB"),
        ("Q4_K", {"precision": "int8"}, "int8", 8.25, "again.* 429 MiB in place of .* 234 MiB"),
        ("Q4_K", {"precision": "float32"}, "float32", 32, "converts.* 1.6 GiB in place of"),
        ("Q4_K", {"executor": "torch"}, "bfloat16", 16, "dequantizes.* 832 MiB in place of"),
        ("Q4_K", {"executor": "torch", "precision": "stored"}, "bfloat16", 16, "dequantizes"),
        ("F16", {"executor": "torch", "precision": "stored"}, "float16", 16, "loads .* float16"),
    ],
)
def test_the_weights_are_sized_and_explained(plan_file, name, options, precision, bits, reason):
    (model,) = plan_file(name, GPU if "executor" in options else CPU, **options).models
    assert model.replicas[0].flags.text("--precision") == precision
    assert model.replicas[0].memory.weights_bytes == pytest.approx(NUM_WEIGHTS * bits / 8, rel=1e-3)
    assert re.search(reason, model.reasons[-1])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("F16", {}, {"--precision int4", "--precision int8"}),
        ("Q4_K", {"precision": "float32"}, {"--precision int4", "--precision int8"}),
        (
            "IQ2_XS",
            {"engine": "builtin", "context": 32768},
            {"--context", "--precision int4", "--engine llamacpp"},
        ),
    ],
)
def test_each_remedy_makes_the_model_fit(plan_file, name, options, expected):
    with pytest.raises(InputError) as error:
        plan_file(name, SMALL_CPU, **options)
    remedies = error.value.remedies
    found = [match[1] for text in remedies if (match := re.match(r"Use (--\w+ \w+)", text))]
    assert {re.sub(r" \d+", "", words) for words in found} == expected
    for option, value in map(shlex.split, found):
        assert plan_file(name, SMALL_CPU, **options | {option[2:]: value}).models
    assert ("quantized_weights" in codes(remedies)) == (name != "Q4_K")


@pytest.mark.parametrize(
    ("name", "expected", "count"),
    [("Q4_K", "builtin", 2), ("projector", "llamacpp", 1), ("flags", "llamacpp", 1)],
)
def test_a_cluster_uses_the_nodes_that_have_the_right_engine(files, name, expected, count):
    config = read_serve_config([str(files[name])], (), {})
    checkpoints = {config.recipes[0].names[0]: prepare.resolve_checkpoint(config.recipes[0])}
    reports = [
        (
            RayNode(f"id{n}", f"n{n}", {"CPU": 8, "memory": 32 * GIB}, n == 0),
            NodeReport(machine.inventory, tuple(machine.installs), checkpoints),
        )
        for n, machine in enumerate([describe_machine(CPU, ["llamacpp"]), describe_machine(CPU)])
    ]
    result = place_on_cluster(config, reports)
    (model,) = result.to_json()["models"]
    assert (model["engine"], len(model["replicas"]), result.warnings) == (expected, count, ())
    assert result.models[0].reasons[0] in model["reasons"]
    if expected == "builtin":
        assert flag_value(result.models[0].replicas[0], "--precision") == "stored"
