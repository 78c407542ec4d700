import pytest
import yaml

from berth.config.precedence import merge_settings
from berth.errors import InputError

RECIPE = """name: [m, other]
source: m.gguf
context: 8192
engine_args: --temp 0.6 --no-mmap
device: [Vulkan0, Vulkan1]
sampling: {top_k: 20, early_stopping: true}
"""
RECIPE_VALUES = {
    "names": ("m", "other"),
    "context": 8192,
    "device": ("Vulkan0", "Vulkan1"),
    "flags": ["--temp", "0.6", "--no-mmap"],
    "top_k": 20,
    "early_stopping": True,
}
LEMONADE_TYPO = '{"checkpoint": "m",\n"recipe_options": {"ctx_sise": 1}}'
# Each line multiplies the one before by nine.
ALIAS_BOMB = "a: &a [x,x,x,x,x,x]\n" + "".join(
    f"{name}: &{name} [{f'*{previous},' * 9}]\n"
    for previous, name in zip("abcdef", "bcdefg", strict=True)
)


def list_values(config):
    (recipe,) = config.recipes
    settings = merge_settings(recipe.config_sources)[0] | recipe.sampling
    flags = [word for source in recipe.config_sources for word in source.flags.words()]
    return {"names": recipe.names, "flags": flags} | {k: s.value for k, s in settings.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_recipe_saved_on_windows_has_the_same_values(read_file, encoding):
    assert list_values(read_file(RECIPE.replace("\n", "\r\n"), encoding=encoding)) == RECIPE_VALUES


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("8192", "8K"),
        ("8192", '"8,192"'),
        ("20", "'20'"),
        ("true", "Yes"),
        (": ", ":\xa0"),
        ("[Vulkan0, Vulkan1]", "Vulkan0, Vulkan1"),
        ("[m, other]", "m, other"),
        ("engine_args", "Engine-Args"),
        ("context: 8192", "<<: {context: 8192}"),
        ("source", "version: '1.0'\nsource"),
        ("source", "version:\nsource"),
        ("--temp 0.6 --no-mmap", "|\n  --temp 0.6  # warm\n  --no-mmap"),
        ("--temp 0.6 --no-mmap", "[--temp, 0.6, --no-mmap]"),
        ("--temp 0.6 --no-mmap", "[--temp 0.6, --no-mmap]"),
        ("--temp 0.6 --no-mmap", "{temp: 0.6, mmap: No}"),
        ("--temp 0.6 --no-mmap", "{llamacpp: --temp=0.6 --no-mmap, vllm: }"),
    ],
)
def test_recipe_in_another_spelling_has_the_same_values(read_file, old, new):
    assert list_values(read_file(RECIPE.replace(old, new))) == RECIPE_VALUES


def test_json_recipe_has_the_same_values_as_yaml(read_file):
    assert list_values(read_file(yaml.safe_load(RECIPE), "file.json")) == RECIPE_VALUES


def test_stop_strings_stay_text(read_file):
    config = read_file({"source": "m", "sampling": {"stop": ["1", " no ", "\U0001f600"]}})
    assert list_values(config)["stop"] == ["1", " no ", "\U0001f600"]


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("source: m\n\ncontxt: 4k", "unknown_key", r"yaml:3: .*'contxt'.* context\?"),
        ("source: m\nsampling:\n  temprature: 1", "unknown_key", r":3: .* temperature\?"),
        (LEMONADE_TYPO, "unknown_key", r":2: .*'ctx_sise'.* ctx_size\?"),
        ("source: m\nreplicas: 2", "unknown_key", ":2: "),
        ("source: m\nsampling:\n  top_p: 7", "invalid_value", ":3: top_p .* 1"),
        ("source: m\ncontext: lots", "invalid_value", ":2: context is 'lots'"),
        ("source: m\ncontext: [1, 2]", "file_invalid", ":2: context"),
        ("source: m\ncontext: 1\ncontext: 2", "duplicate_key", ":3: .* line 2"),
        ("source: m\ncontext: 1\nContext: 2", "duplicate_key", ":3: "),
        ("source: [m", "file_damaged", ":1: "),
        ("name: m", "missing_key", "source"),
        ("", "file_invalid", "empty"),
        ("models:\n- source: m\n  replica: 2", "unknown_key", r":3: .* replicas\?"),
        ("models:\n- {source: m, recipe: n}", "file_invalid", ":2: "),
        ("models:\n- recipe: absent.yaml", "file_missing", ":2: "),
        ("models:\n- recipe: file.yaml", "nested_deployment", ":2: "),
        pytest.param(ALIAS_BOMB, "file_too_large", "50,000", id="alias bomb"),
    ],
)
def test_mistake_is_reported_with_its_line(read_file, text, code, message):
    with pytest.raises(InputError, match=message) as raised:
        read_file(text)
    assert raised.value.code == code


@pytest.mark.parametrize("rest", ["source: m", "models: [m]", "weights: m"])
def test_later_version_is_reported_before_its_unknown_keys(read_file, rest):
    with pytest.raises(InputError, match=r"file\.yaml:2: ") as raised:
        read_file(f"new_key: 1\nVersion: 2\n{rest}")
    assert raised.value.code == "unsupported_version"


def test_deployment_entry_beats_the_top_of_the_file_which_beats_the_recipe(read_file, tmp_path):
    (tmp_path / "m.yaml").write_text("source: ./m.gguf\ncontext: 1k\nprecision: int8\nengine: vllm")
    text = "context: 2k\nprecision: int4\nmodels:\n- recipe: m.yaml\n  context: 3k"
    (recipe,) = read_file(text).recipes
    settings, _ = merge_settings(recipe.config_sources)
    origins = [
        settings[key].origin.rpartition("/")[2] for key in ("context", "precision", "engine")
    ]
    assert origins == ["file.yaml:5", "file.yaml:2", "m.yaml:4"]
    assert (recipe.names, recipe.source) == (("m",), f"{tmp_path}/./m.gguf")
