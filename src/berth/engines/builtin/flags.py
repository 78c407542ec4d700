"""Engine flags on the built-in engine, which has none of its own.

A recipe for a safetensors model may carry vLLM's flags, and must still work on a machine without
vLLM. The built-in engine honors `--dtype` from such a file, and warns that it ignores the rest.

The flags of a GGUF model are llama.cpp's. They often set the sampler or the chat template, so they
keep the model on llama.cpp unless the user chooses the built-in engine.
"""

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.flags import has_command_line_flags
from berth.engines.vllm.flags import read_dtype
from berth.errors import InputError

_TORCH_PRECISIONS = ("stored", "bfloat16", "float16", "float32")
_CPU_PRECISIONS = ("stored", "mixed", "int8", "int4", "float32")


def llamacpp_flags_reason(config: DeploymentConfig) -> str | None:
    """Return a clause that names what in a GGUF model's settings is written for llama.cpp."""
    if flags := _list_given_flags(config).items:
        return f"the engine flag {flags[0].name}, from {flags[0].origin}, is for llama.cpp"
    # llama.cpp's own --device flag has become this setting.
    return "the engine flag --device is for llama.cpp" if config.spread else None


def read_precision(
    checkpoint: Checkpoint, config: DeploymentConfig, uses_torch: bool
) -> tuple[str | None, list[str]]:
    """Return the precision that the settings fix, and warnings about flags that do not apply.

    Raise InputError for a command-line engine flag, or for a precision that the executor lacks.
    """
    flags, precision, warnings = _list_given_flags(config), config.precision, []
    if has_command_line_flags(flags):
        raise InputError(
            "The built-in engine takes no --engine-args. Leave them out, or choose the --engine "
            "that they are for.",
            code="unsupported_option",
        )
    if not precision and (dtype_flag := flags.find("--dtype")):
        precision = read_dtype(flags)
        if not uses_torch and precision not in (None, "float32"):
            warnings.append(
                f"{dtype_flag.origin}: dtype {precision} runs as float32, because the built-in "
                "engine has no 16-bit arithmetic on a CPU. --precision int8 is faster."
            )
            precision = "float32"
    choices = _TORCH_PRECISIONS if uses_torch else _CPU_PRECISIONS
    if precision not in (None, *choices):
        where = "under PyTorch" if uses_torch else "on a CPU"
        raise InputError(
            f"--precision is {precision!r}, but {where} it is one of auto, {', '.join(choices)}.",
            code="unsupported_option",
        )
    if ignored := flags.without("--dtype").items:
        owner = "llama.cpp" if checkpoint.format == "gguf" else "vLLM"
        warnings.append(
            f"The engine flags in {ignored[0].origin} are for {owner}, and do not apply here: "
            f"{', '.join(flag.name for flag in ignored)}."
        )
    return precision, warnings


def read_kv_precision(
    config: DeploymentConfig, precision: str | None, uses_torch: bool
) -> str | None:
    """Return the engine's `--kv-precision`. Raise InputError for one that the executor lacks."""
    if not uses_torch:
        return config.kv_precision
    if config.kv_precision == "int8":
        fix = "run the model on the CPU kernels with --device cpu --executor cpu"
    elif config.kv_precision not in (None, precision):
        fix = f"add --precision {config.kv_precision}"
    else:
        return None
    raise InputError(
        f"--kv-precision {config.kv_precision} does not work under PyTorch, which keeps the KV "
        f"cache in the weights' floating-point type. Leave the option out, or {fix}.",
        code="unsupported_option",
    )


def _list_given_flags(config: DeploymentConfig) -> Flags:
    """Leave out the flags that stand for inherited variables, which may be for another program."""
    flags = config.engine_args.items
    return Flags(tuple(flag for flag in flags if flag.origin not in config.engine_variables))
