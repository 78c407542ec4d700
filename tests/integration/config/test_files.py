"""Recipes and deployments, through the plans that they give."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

import berth
from berth.config.schemas import deployment_schema, recipe_schema
from berth.config.serve_config import read_serve_config
from berth.errors import InputError
from tests.support.plans import flag, groups
from tests.support.servers import fetch, run_server
from tests.support.shapes import LLAMA_8B, write_config, write_dense_gguf

ROOT = Path(__file__).parents[3]
RECIPE = """name: [m, other]
source: m.gguf
context: 8192
engine_args: --temp 0.6 --no-mmap
device: [Vulkan0, Vulkan1]
sampling: {top_k: 20, early_stopping: true}
"""


@pytest.fixture
def plan(tmp_path):
    write_dense_gguf(tmp_path / "m.gguf", 4)
    write_config(tmp_path / "hf", LLAMA_8B)

    def of_file(content, file="r.yaml", encoding="utf-8", **options):
        text = content if isinstance(content, str) else json.dumps(content, indent="\t")
        (tmp_path / file).write_bytes(text.encode(encoding))
        return berth.plan(tmp_path / file, hardware="3xH100", **options)

    return of_file


def flags_of(placement):
    return " ".join(placement.models[0].replicas[0].flags.words())


def essence(placement):
    model = placement.models[0]
    return [replica.command for replica in model.replicas], placement.served[0].sampling


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        ("8192", "8K", "utf-8"),
        ("8192", '"8,192"', "utf-8"),
        ("20", "'20'", "utf-8"),
        ("true", "Yes", "utf-8"),
        (": ", ":\xa0", "utf-8"),
        ("[Vulkan0, Vulkan1]", "vulkan0, Vulkan1", "utf-8"),
        ("[m, other]", "m, other", "utf-8"),
        ("--temp 0.6 --no-mmap", "|\n  --temp 0.6  # warm\n  --no-mmap", "utf-8"),
        ("engine_args", "Engine-Args", "utf-8"),
        ("--temp 0.6 --no-mmap", "[--temp, 0.6, --no-mmap]", "utf-8"),
        ("--temp 0.6 --no-mmap", "[--temp 0.6, --no-mmap]", "utf-8"),
        ("--temp 0.6 --no-mmap", "{temp: 0.6, mmap: No}", "utf-8"),
        ("--temp 0.6 --no-mmap", "{llamacpp: --temp=0.6 --no-mmap, vllm: --seed 1}", "utf-8"),
    ],
)
def test_files_as_people_save_them(plan, old, new, encoding):
    assert essence(plan(RECIPE.replace(old, new), encoding=encoding)) == essence(plan(RECIPE))


def test_json_is_the_same_as_yaml(plan):
    assert essence(plan(yaml.safe_load(RECIPE), "r.json")) == essence(plan(RECIPE))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("source: m.gguf\n\ncontxt: 4k", r"r\.yaml:3: .* 'contxt'\. Did you mean context\?"),
        ("source: m.gguf\nsampling:\n  temprature: 1", r":3: .*Did you mean temperature\?"),
        ("source: m.gguf\nsampling:\n  top_p: 7", r":3: top_p should be less than or equal to 1"),
        ("source: m.gguf\nsampling: {num_beams: 4}", "llama.cpp.* has no beams"),
        ("source: m.gguf\ncontext: lots", r":2: context is 'lots'"),
        ("source: m.gguf\ncontext: 1\ncontext: 2", ":3: context is given twice, first on line 2"),
        ("source: m.gguf\nversion: 2", ":2: this Berth reads files of version 1"),
        ("source: [m.gguf", ":1: not valid YAML"),
        ("name: m", "needs a source"),
        ("", "is empty"),
        ("models:\n- source: m.gguf\n  replica: 2", r":3: .*Did you mean replicas\?"),
        ("models:\n- recipe: r.yaml", "cannot hold another"),
        (
            "a: &a [x,x,x,x,x,x]\n"
            + "".join(
                f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdef", "bcdefg", strict=True)
            ),
            "more than",
        ),
        (
            '{"checkpoint": "m.gguf",\n"recipe_options": {"ctx_sise": 1}}',
            r":2: .*Did you mean ctx_size",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_mistakes_are_found_by_line(plan, text, problem):
    with pytest.raises(InputError, match=problem):
        plan(text)


@pytest.mark.parametrize(
    ("recipe", "typed", "merged"),
    [
        ("-b 4096 --top-k 20", "--batch-size 512", "--top-k 20 --batch-size 512"),
        ("--no-mmap -nkvo", "--mmap --kv-offload", "--mmap --kv-offload"),
        ("--seed -1 --keep -1", "--keep=0", "--seed -1 --keep 0"),
        ("-ot a=CPU,b=CPU", "--override-tensor b=CUDA0", "--override-tensor b=CUDA0,a=CPU"),
        ("-l 1+1 -l 2-1", "", "-l 1+1 -l 2-1"),
        ("-l 1+1 -l 2-1", "--logit-bias 3+1", "--logit-bias 3+1"),
        (
            """--chat-template-kwargs '{"a": "-b 1"}'""",
            "-b 64",
            """--chat-template-kwargs {"a": "-b 1"} -b 64""",
        ),
    ],
)
def test_flags_merge_one_by_one(plan, recipe, typed, merged):
    placement = plan({"source": "m.gguf", "engine_args": recipe}, engine_args=typed)
    assert flags_of(placement) == f"{merged} -c 32768 -ngl 999"


def test_flags_as_a_mapping(plan):
    text = "source: m.gguf\nengine_args: {jinja: , b: 64, fa: false, logit_bias: [1-1, 2+1]}"
    assert flags_of(plan(text)).startswith(
        "--jinja -b 64 --flash-attn off --logit-bias 1-1 --logit-bias 2+1"
    )


def test_a_deployments_devices_stand_where_they_can(plan):
    text = "exclude_device: 0\nmodels:\n- {source: m.gguf, exclude_device: 1}"
    assert groups(plan(text)) == [["cuda:2"]]
    text = "device: Vulkan1\nmodels: [m.gguf]"
    assert groups(plan(text, backend="vulkan")) == [["cuda:1"]]
    assert groups(plan(text, backend="cpu")) == [["cpu"]]


def test_precedence_and_where_each_value_came_from(plan, tmp_path, monkeypatch):
    (tmp_path / "m.yaml").write_text(
        "source: m.gguf\ncontext: 1k\nengine_args: -b 1 -ub 1 -s 1 --keep 1"
    )
    monkeypatch.setenv("BERTH_ENGINE_ARGS", "-b 3 -ub 3")
    monkeypatch.setenv("BERTH_THREADS", "3")
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_K", "q8_0")
    deployment = (
        "replicas: 2\nthreads: 2\nmodels:\n- recipe: m.yaml\n  engine_args: -b 2 -ub 2 -s 2"
    )
    placement = plan(deployment, engine_args="-b 4")
    origins = {
        f"{each['setting']} {each['value']}".strip(): each["origin"].rpartition("/")[2]
        for each in placement.to_json()["models"][0]["settings"]
    }
    assert origins == {
        **{"context 1024": "m.yaml:2", "replicas 2": "r.yaml:1", "threads 3": "BERTH_THREADS"},
        **{"--keep 1": "m.yaml:3", "-s 2": "r.yaml:5", "-ub 3": "BERTH_ENGINE_ARGS"},
        **{"-b 4": "--engine-args", "-ctk q8_0": "LLAMA_ARG_CACHE_TYPE_K"},
    }
    assert re.search(r"-s 2 +from .*r\.yaml:5", str(placement))


def test_an_option_and_its_flag_go_by_their_layers(plan):
    assert plan("source: m.gguf\nengine_args: -c 8192", context=512).models[0].context == 512
    assert (
        plan("source: m.gguf\ncontext: 8k", engine_args="--ctx-size 512").models[0].context == 512
    )


@pytest.mark.parametrize(
    "line",
    [
        "device: 0,1",
        "engine_args: --device CUDA0,CUDA1 -ts 1,1",
        "engine_args: -ngl 0",
        "engine_args: -ot blk=CUDA1",
        "backend: cpu",
    ],
)
def test_the_operators_devices_survive_any_recipe(plan, line):
    placement = plan(f"source: m.gguf\n{line}", device="2")
    assert groups(placement) == [["cuda:2"]] and "r.yaml:2" in placement.warnings[0]
    assert flag(placement.models[0].replicas[0], "-ngl") == "999"


@pytest.mark.parametrize(
    "text",
    [
        "source: m.gguf\nengine_args: --host 0.0.0.0",
        "source: m.gguf\nengine_args: --log_file /x",
        "source: m.gguf\nengine_args: --slot-save-path /x",
        "source: m.gguf\nengine_args: --tools all",
        "source: m.gguf\nengine_args: --rpc a:1",
        "source: m.gguf\nengine_args: --mlock=--props",
        "source: m.gguf\nengine_args: --spec-draft-hf a/b",
        "source: hf\nengine_args: --trust-remote-code",
        "source: hf\nengine_args: --trust-remote",
        "source: hf\nengine_args: --enforce-eager=--trust-remote-code",
        "source: hf\nengine_args: {hf_overrides: {auto_map: x}}",
        "source: hf\nengine_args: --speculative-config.model x",
        "models: [m.gguf]\nhost: 0.0.0.0",
        "models: [m.gguf]\nengine_path: ./x",
        "models: [m.gguf]\nenv_file: r.yaml",
    ],
)
def test_a_strangers_file_only_tunes(plan, text):
    with pytest.raises(InputError, match=r"r\.yaml:2: a file may not set .*--trust-files"):
        plan(text)


def test_a_trusted_one_does_more(plan):
    placement = plan("source: hf\nengine_args: --trust-remote-code", trust_files=True)
    assert "--trust-remote-code" in flags_of(placement)


def test_a_deployment_places_each_model(plan):
    text = "models:\n- {source: m.gguf, device: 2}\n- {source: hf, name: b, device: 0-1}"
    placement = plan(text)
    assert [model.name for model in placement.models] == ["m.gguf", "b"]
    assert (groups(placement, 0), groups(placement, 1)) == ([["cuda:2"]], [["cuda:0"], ["cuda:1"]])


def test_lemonades_two_files_and_its_names(plan, tmp_path, monkeypatch):
    models = {"M": {"checkpoint": "m.gguf", "recipe": "llamacpp"}, "Art": {"recipe": "sd-cpp"}}
    saved = {
        "user.M": {
            "ctx_size": 4096,
            "llamacpp_args": "-b 64",
            "llamacpp_backend": "",
            "pinned": True,
        }
    }
    assert plan(models, "user_models.json").models[0].context == 32768
    for content, file in [(saved, "recipe_options.json"), (models, "user_models.json")]:
        placement = plan(content, file)
        assert (placement.models[0].name, flags_of(placement)) == (
            "user.M",
            "-b 64 -c 4096 -ngl 999",
        )
        assert "Art is for sd-cpp" in placement.warnings[0]
    monkeypatch.setenv("LEMONADE_CACHE_DIR", str(tmp_path))
    assert berth.plan("M", hardware="H100").models[0].context == 4096


@pytest.mark.reference_data
def test_lemonades_published_recipes(reference_data, plan):
    paths = list((reference_data / "lemonade-recipes").glob("*.json"))
    for path in paths:
        (recipe,) = read_serve_config([str(path)], (), {}).recipes
        assert recipe.source.startswith("unsloth/") and not recipe.warnings
        content = json.loads(path.read_text()) | {"checkpoints": {"main": "m.gguf"}}
        assert plan(content, "r.json").models[0].context == 32768
    assert paths


def test_sampling_defaults_give_way_to_a_request(folder):
    (folder / "r.yaml").write_text("source: .\nsampling: {num_beams: 3, max_tokens: 4, top_k: 1}")
    with run_server(folder / "r.yaml") as server:

        def choice(**fields):
            fields |= {"prompt": "a", "ignore_eos": True, "return_token_ids": True}
            return fetch(f"{server.url}/v1/completions", {"model": "r", **fields})[1]["choices"][0]

        assert "score" in choice() and len(choice()["token_ids"]) == 4
        sampled = choice(temperature=1, max_completion_tokens=2)
        assert "score" not in sampled and len(sampled["token_ids"]) == 2
        assert fetch(f"{server.url}/v1/completions", {"prompt": "a", "n": 4})[0] == 400


@pytest.mark.parametrize(
    ("kind", "schema"), [("recipe", recipe_schema), ("deployment", deployment_schema)]
)
def test_the_schemas_take_the_docs_examples(kind, schema):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text())
    (example,) = (
        each for each in map(yaml.safe_load, blocks) if ("models" in each) == (kind != "recipe")
    )
    jsonschema.validate(example, schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example | {"contxt": 1}, schema())
