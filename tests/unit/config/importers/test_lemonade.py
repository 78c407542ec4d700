import pytest

from berth.config.importers.lemonade import parse_load_options
from berth.config.precedence import merge_settings
from berth.errors import InputError

OPTIONS = {
    "ctx_size": 4096,
    "llamacpp_backend": "vulkan",
    "llamacpp_args": "-b 64",
    "vllm_args": "--seed 1",
    "pinned": True,
    "auto_evict": True,
}


@pytest.mark.parametrize(
    ("engine", "own_values", "flags"),
    [("llamacpp", {"preferred_backend": "vulkan"}, ["-b", "64"]), ("vllm", {}, ["--seed", "1"])],
)
def test_recipe_takes_the_options_of_its_own_engine(read_file, engine, own_values, flags):
    content = {"checkpoint": "org/m", "recipe": engine, "recipe_options": OPTIONS}
    (recipe,) = read_file(content).recipes
    values = {key: s.value for key, s in merge_settings(recipe.config_sources)[0].items()}
    common = {"engine": engine, "context": 4096, "pinned": True, "idle_seconds": 300}
    assert values == common | own_values | {"split_reasoning": True}
    assert [word for source in recipe.config_sources for word in source.flags.words()] == flags


def test_unknown_key_and_unused_checkpoint_are_warnings(read_file):
    checkpoints = {"main": "org/m", "mmproj": "org/m:p.gguf", "draft": "org/d"}
    (recipe,) = read_file({"checkpoints": checkpoints, "novelty": 1}).recipes
    assert (recipe.source, recipe.projector) == ("org/m", "org/m:p.gguf")
    assert "novelty" in recipe.warnings[0] and "draft" in recipe.warnings[1]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ({"checkpoint": "m", "recipe_options": {"ctx_sise": 1}}, "unknown_key"),
        ({"checkpoint": "m", "recipe": "sd-cpp"}, "unsupported_setting"),
        ({"model_name": "m"}, "missing_key"),
        ({"Art": {"checkpoint": "m", "recipe": "sd-cpp"}}, "no_model"),
        ({"user.M": {"ctx_size": 1024}}, "file_invalid"),
    ],
)
def test_unusable_file_is_refused(read_file, content, code):
    with pytest.raises(InputError) as raised:
        read_file(content)
    assert raised.value.code == code


def test_load_request_fields_become_option_keys():
    fields = {"llamacpp_backend": "rocm", "llamacpp_args": "", "merge_args": True}
    assert parse_load_options(fields) == {"llamacpp": "rocm"}
    assert parse_load_options({"save_options": True}) == {"save_options": True}
