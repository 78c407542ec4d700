"""Reading an engine's help, and merging and checking its flags."""

import pytest

from berth.config.flags import Flag, Flags
from berth.config.precedence import ConfigSource, Priority, Setting
from berth.engines.base.flags import EngineOption, parse_help
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.engines.registry import ADAPTERS
from berth.engines.vllm.flags import VllmFlagTable
from berth.errors import InputError
from tests.support.adapters import make_config

HELP = """----- options -----
-c,    --ctx-size N                     how long
--mmap, --no-mmap                       whether to map
--mlock                                 whether to lock
--range START END                       two values
--draft-max N                           this has been removed. use --other
                                        (env: LLAMA_ARG_DRAFT_MAX)
--top-k N                               how many
--top-p N                               how much
-td,   --threads-draft N                how parallel
"""
LLAMA = LlamaCppFlagTable(parse_help(HELP, shows_values=True))
VLLM = VllmFlagTable()


def merge(table, *sources):
    normalized = [Flags(tuple(table.normalize(Flags.parse(text).items))) for text in sources]
    return " ".join(table.merge(normalized).words())


def test_help_gives_spellings_value_counts_and_removals():
    assert parse_help(HELP, shows_values=True)[:5] == [
        EngineOption(("-c", "--ctx-size"), None, 1),
        EngineOption(("--mmap", "--no-mmap"), None, 0),
        EngineOption(("--mlock",), None, 0),
        EngineOption(("--range",), None, 2),
        EngineOption(("--draft-max",), "it has been removed; use --other", 1),
    ]


def test_the_short_help_of_a_wrapper_refuses_no_flag():
    table = LlamaCppFlagTable(parse_help("--only N    one option"))
    assert table.unsupported_reason(Flag("--anything")) is None


def test_flags_that_the_help_contradicts_are_unsupported():
    assert LLAMA.unsupported_reason(Flag("--top_k", ("1",))) is None
    assert "1 value" in LLAMA.unsupported_reason(Flag("--top-k", ("1", "2")))
    assert "--top-k" in LLAMA.unsupported_reason(Flag("--topk"))
    assert "removed" in LLAMA.unsupported_reason(Flag("--draft-max", ("1",)))


@pytest.mark.parametrize(
    ("sources", "merged"),
    [
        (["-c 1 --top-k 2", "--ctx_size 3"], "--top-k 2 --ctx_size 3"),
        (["--mmap", "--no-mmap"], "--no-mmap"),
        (["--mlock", "--no-mlock"], ""),
        (["-l a -l b", "-l c d"], "-l c -l d"),
        (["-ot a=CPU,b=CPU", "-ot b=CUDA0"], "-ot b=CUDA0,a=CPU"),
        (["--ngl 9 --no-flash-attn"], "-ngl 9 --flash-attn off"),
    ],
)
def test_a_higher_source_replaces_an_option_in_any_spelling(sources, merged):
    assert merge(LLAMA, *sources) == merged


def test_keys_of_a_json_flag_merge_separately():
    merged = merge(VLLM, "-sc.method a -sc.k 1", "--speculative-config.method b")
    assert merged == "-sc.k 1 --speculative-config.method b"


@pytest.mark.parametrize(
    ("table", "text", "is_safe"),
    [
        (LLAMA, "-ngl -1", True),
        (LLAMA, "-dio", True),
        (LLAMA, "--log-file x", False),
        (LLAMA, "--checkpoint-dir x", False),
        (LLAMA, "--mlock=--log-file", False),
        (VLLM, "-tp 2", True),
        (VLLM, "--trust-remote-code", False),
        (VLLM, """--hf-overrides '{"rope_theta": 1}'""", True),
        (VLLM, """--hf-overrides '{"auto_map": {}}'""", False),
        (VLLM, "--hf-overrides []", False),
        (VLLM, "-sc.method ngram", True),
        (VLLM, "-sc.model org/draft", False),
    ],
)
def test_only_tuning_flags_are_safe_in_a_file(table, text, is_safe):
    (flag,) = Flags.parse(text).items
    assert table.is_safe(flag) == is_safe


def test_choosing_devices_drops_a_recipes_flags_about_devices():
    recipe = ConfigSource(Priority.RECIPE, flags=Flags.parse("-ts 1,1 -ot a=CPU -c 8 -t 2"))
    chosen = {"device": Setting(("cuda:1",), "--device"), "context": Setting(16, "--context")}
    (recipe, _), warnings = LLAMA.reconcile([recipe, ConfigSource(Priority.COMMAND_LINE, chosen)])
    assert recipe.flags.words() == ["-ot", "a=CPU", "-t", "2"] and len(warnings) == 1


def test_only_llamacpp_inherits_its_environment_variables():
    environ = {"LLAMA_ARG_CTX_SIZE": "512", "LLAMA_ARG_PORT": "1"}
    assert LLAMA.inherited_source(environ).flags.words() == ["-c", "512"]
    assert not VLLM.inherited_source(environ).flags


@pytest.mark.parametrize(
    ("engine", "flags", "context", "remaining"),
    [
        ("vllm", "--max-model-len 8K --seed 1", 8192, "--seed 1"),
        ("vllm", "--max-model-len auto", None, ""),
        ("llamacpp", "-c 8192 -np 4", 2048, "-np 4"),
        ("llamacpp", "-c 8192 -np 4 -kvu", 8192, "-np 4 -kvu"),
        ("builtin", "--max-model-len 8K", None, "--max-model-len 8K"),
    ],
)
def test_a_context_flag_becomes_the_context_option(engine, flags, context, remaining):
    config = ADAPTERS[engine].absorb_flags(make_config(flags))
    assert (config.context, config.engine_args.words()) == (context, remaining.split())


@pytest.mark.parametrize(
    ("flags", "code"), [("--port 1", "reserved_flag"), ("-tp 4", "conflicting_options")]
)
def test_a_flag_that_fights_berth_is_refused(flags, code):
    with pytest.raises(InputError) as error:
        ADAPTERS["vllm"].absorb_flags(make_config(flags, tensor_parallel=2))
    assert error.value.code == code
