"""Reads Ray Serve LLM's `LLMConfig`, alone or inside a Serve file, without importing Ray."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from berth.config.documents import DocumentNode, Section, normalize_key, read_document
from berth.config.flags import Flags
from berth.config.importers.ray_resources import DeviceRequirement, read_amount, read_resources
from berth.config.precedence import ConfigSource, Priority, Setting
from berth.config.ray_options import RayOptions
from berth.config.recipes import ParsedModels, Recipe, read_setting
from berth.config.syntax import count
from berth.utils.text import sanitize_line

# Ray Serve LLM runs only this engine, so `engine_kwargs` are its arguments.
_RAY_ENGINE = "vllm"
_UNSUPPORTED_KEYS = ("lora_config", "experimental_configs", "callback_config", "server_cls")
_CONFIG_KEYS = (
    *("model_loading_config", "engine_kwargs", "deployment_config", "runtime_env", "llm_engine"),
    *("use_cpu", "accelerator_type", "accelerator_config", "placement_group_config"),
    *("log_engine_metrics", *_UNSUPPORTED_KEYS),
)
_TIMER_KEYS = (
    *("health_check_period_s", "health_check_timeout_s"),
    *("graceful_shutdown_wait_loop_s", "graceful_shutdown_timeout_s"),
)
_DEPLOYMENT_KEYS = (
    *("name", "num_replicas", "autoscaling_config", "ray_actor_options"),
    *("max_ongoing_requests", "max_queued_requests", *_TIMER_KEYS),
)
_AUTOSCALING_TUNING_KEYS = (
    *("target_ongoing_requests", "upscale_delay_s", "downscale_delay_s", "look_back_period_s"),
    *("downscale_to_zero_delay_s", "metrics_interval_s", "upscaling_factor", "downscaling_factor"),
)
_AUTOSCALING_KEYS = ("min_replicas", "initial_replicas", "max_replicas", *_AUTOSCALING_TUNING_KEYS)
_PROXY_KEYS = ("proxy_location", "grpc_options", "logging_config", "tracing_config")
_APPLICATION_KEYS = ("name", "route_prefix", "import_path", "args", "runtime_env", "logging_config")
_BUILDERS = ("ray.serve.llm.build_openai_app", "berth.ray.build_openai_app", "berth.ray.build_app")
# These are off by default, and older versions of vLLM have no `--no-` flag for them.
_KWARGS_WITHOUT_NEGATION = ("trust_remote_code", "enforce_eager")
_DEFAULT_MAX_REPLICAS = 100  # This is Ray's limit for `num_replicas: auto`.
_MAX_WORLD_SIZE = 2**14
_UNLIMITED_QUEUE = 2**30


def is_ray_config(document: DocumentNode) -> bool:
    keys = ("applications", "llm_configs", "model_loading_config")
    return any(first.get(key) for first in document.as_list()[:1] for key in keys)


def read_ray_file(document: DocumentNode) -> ParsedModels:
    """Read a Serve file, a builder's `args`, a list of configs, or a single config."""
    if isinstance(document.content, list):
        return ParsedModels(_read_configs(document, None))
    keys = set(map(normalize_key, document.as_mapping("A Ray config")))
    if "applications" in keys:
        return _read_serve_file(document)
    if "llm_configs" in keys:
        return ParsedModels(_read_builder_args(document, None))
    return ParsedModels((read_llm_config(document),))


def _read_serve_file(document: DocumentNode) -> ParsedModels:
    section = document.as_section("A Serve file", ("applications", "http_options", *_PROXY_KEYS))
    applications = section["applications"]
    if not isinstance(applications.content, list) or not applications.content:
        raise applications.error("applications must be a list, and each entry needs llm_configs.")
    ignored = {key: section[key] for key in _PROXY_KEYS if key in section}
    http = section["http_options"].as_mapping("http_options") if "http_options" in section else {}
    server_settings = {"port": read_setting("port", http.pop("port"))} if "port" in http else {}
    ignored |= {f"http_options.{sanitize_line(key)}": node for key, node in http.items()}
    recipes: list[Recipe] = []
    for entry in applications.content:
        application = entry.as_section("An application", _APPLICATION_KEYS)
        import_path = application.get("import_path")
        builder = import_path.as_text("import_path").replace(":", ".") if import_path else None
        if builder not in _BUILDERS or "args" not in application:
            raise entry.error(
                "Berth runs only an application whose import_path is "
                "ray.serve.llm:build_openai_app and whose args have llm_configs.",
                "unsupported_setting",
            )
        if (prefix := application.get("route_prefix")) and prefix.as_text("route_prefix") != "/":
            ignored["route_prefix"] = prefix
        recipes += _read_builder_args(application["args"], application.get("runtime_env"))
    warnings = [
        f"{node.location}: {key} is ignored, because it configures Ray's proxy. Berth serves at "
        "the root of --host."
        for key, node in ignored.items()
    ]
    recipes[0] = replace(recipes[0], warnings=(*warnings, *recipes[0].warnings))
    return ParsedModels(tuple(recipes), server_settings)


def _read_builder_args(args: DocumentNode, runtime_env: DocumentNode | None) -> tuple[Recipe, ...]:
    if not (configs := args.as_section("args", ("llm_configs",)).get("llm_configs")):
        raise args.error("args needs llm_configs.", "missing_key")
    return _read_configs(configs, runtime_env)


def _read_configs(configs: DocumentNode, runtime_env: DocumentNode | None) -> tuple[Recipe, ...]:
    if not (entries := configs.as_list()):
        raise configs.error("llm_configs is empty. List at least one config.", "no_model")
    return tuple(read_llm_config(_load_referenced_config(entry), runtime_env) for entry in entries)


def _load_referenced_config(entry: DocumentNode) -> DocumentNode:
    """Read the file that an entry of `llm_configs` names, or return an inline config as it is.

    The file is looked for beside the one that names it, then in the working directory, as Ray does.
    """
    if not isinstance(entry.content, str):
        return entry
    for path in (entry.as_path("llm_configs"), written := entry.as_text("llm_configs")):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a very long name)
            return read_document(Path(path))
    raise entry.error(f"llm_configs names {written!r}, which is not a file.", "file_missing")


def read_llm_config(document: DocumentNode, application_env: DocumentNode | None = None) -> Recipe:
    """Read one `LLMConfig`. `application_env` is the `runtime_env` of its Serve application."""
    config = document.as_section("An LLMConfig", _CONFIG_KEYS)
    _check_supported(config)
    if "model_loading_config" not in config:
        problem = "An LLMConfig needs a model_loading_config with a model_id."
        raise document.error(problem, "missing_key")
    name, source = _read_model_loading_config(config["model_loading_config"])
    settings, flags, warnings = _read_engine_kwargs(config.get("engine_kwargs"))
    node = config.get("deployment_config")
    deployment = node.as_section("deployment_config", _DEPLOYMENT_KEYS) if node else {}

    tensor_parallel = flags.count("--tensor-parallel-size") or 1
    pipeline_parallel = flags.count("--pipeline-parallel-size") or 1
    world_size = tensor_parallel * pipeline_parallel
    actor_options = deployment.get("ray_actor_options")
    resources = read_resources(config, actor_options, min(world_size, _MAX_WORLD_SIZE), warnings)
    resources_node = config.get("placement_group_config", node or document)
    if resources.num_gpus:
        if resources.num_gpus != world_size:
            raise resources_node.error(
                f"placement_group_config has {resources.num_gpus} GPUs, but tensor_parallel_size "
                f"x pipeline_parallel_size is {world_size}. Make them agree.",
                "conflicting_options",
            )
        settings["tensor_parallel"] = Setting(tensor_parallel, resources_node.location)
        settings["pipeline_parallel"] = Setting(pipeline_parallel, resources_node.location)
    if resources.num_cpus:
        settings["threads"] = Setting(resources.num_cpus, resources_node.location)

    replica_settings, autoscaling = _read_replica_counts(deployment, document)
    devices, no_device_message = _select_devices(name, resources.device, document)
    max_queue = _read_count(deployment, "max_queued_requests", minimum=-1)
    ray_options = RayOptions(
        devices=devices,
        no_device_message=no_device_message,
        resources=resources.custom,
        single_node=resources.single_node,
        runtime_env=_merge_runtime_envs(application_env, config.get("runtime_env")),
        deployment=_read_serve_options(deployment),
        autoscaling=autoscaling,
        max_queue=_UNLIMITED_QUEUE if max_queue == -1 else max_queue,
    )
    env_node = config.get("runtime_env") or application_env or document
    settings |= replica_settings
    settings["device"] = Setting(devices, document.location)
    settings["ray_options"] = Setting(ray_options, env_node.location)
    recipe = Recipe(source, (name,), warnings=tuple(warnings))
    return recipe.with_sources(ConfigSource(Priority.DEPLOYMENT, settings, flags))


def _check_supported(config: Section) -> None:
    for key in _UNSUPPORTED_KEYS:
        if key in config and config[key].content:
            problem = f"Berth does not support {key}. Remove it."
            raise config[key].error(problem, "unsupported_setting")
    if (node := config.get("llm_engine")) and node.as_text("llm_engine").lower() != _RAY_ENGINE:
        problem = "llm_engine can only be vLLM. To run another engine, use Berth's --engine."
        raise node.error(problem, "unsupported_setting")


def _read_model_loading_config(node: DocumentNode) -> tuple[str, str]:
    """Return the name to serve the model under, and its source."""
    keys = ("model_id", "model_source", "tokenizer_source")
    section = node.as_section("model_loading_config", keys)
    if "model_id" not in section or not (name := section["model_id"].as_text("model_id")):
        raise node.error("model_loading_config needs a model_id.", "missing_key")
    source = section.get("model_source", section["model_id"])
    if not isinstance(source.content, str) or "://" in source.content:
        raise source.error(
            "Berth does not support a model_source in cloud storage. Give a hub id, or a folder "
            "that every node has.",
            "unsupported_setting",
        )
    tokenizer = section.get("tokenizer_source")
    if tokenizer and tokenizer.as_text("tokenizer_source") != source.as_text("model_source"):
        problem = "Berth does not support tokenizer_source. Put the tokenizer with the model."
        raise tokenizer.error(problem, "unsupported_setting")
    return name, source.as_path("model_source")


def _read_engine_kwargs(kwargs: DocumentNode | None) -> tuple[dict[str, Setting], Flags, list[str]]:
    """Turn `engine_kwargs` into settings, vLLM flags and warnings.

    If another engine runs the model, it honors those of the flags that it can.
    """
    settings, flags, warnings = {}, Flags(), []
    for written, node in kwargs.as_mapping("engine_kwargs").items() if kwargs else ():
        key, value = normalize_key(written), node.to_python()
        flag_name = key.replace("_", "-")
        if key in ("model", "served_model_name"):
            problem = f"engine_kwargs may not set {key}. Use model_loading_config."
            raise node.error(problem, "unsupported_setting")
        if key == "max_model_len":
            context = node.parse(key, count(minimum=-1))
            settings["context"] = Setting(None if context in (0, -1) else context, node.location)
        elif key == "distributed_executor_backend":
            warnings.append(f"{node.location}: {key} is ignored, because Berth's plan decides it.")
        elif not isinstance(value, bool):
            # The values are attached afterwards, so that none can be taken for another flag.
            values = [json.dumps(value)] if isinstance(value, dict) else node.as_texts(key)
            (flag,) = Flags.parse([f"--{flag_name}"], node.location, _RAY_ENGINE).items
            flags += Flags((replace(flag, values=tuple(values)),))
        elif value or key not in _KWARGS_WITHOUT_NEGATION:
            prefix = "--" if value else "--no-"
            flags += Flags.parse([prefix + flag_name], node.location, _RAY_ENGINE)
    return settings, flags, warnings


def _select_devices(
    name: str, requirement: DeviceRequirement | None, document: DocumentNode
) -> tuple[tuple[str, ...], str]:
    """Return the device selectors, and the error to report if they match nothing."""
    if requirement and requirement.is_cpu:
        return ("cpu",), ""
    selector, missing = "gpu", "there is none"
    node, cause, fix = document, "which is the default for a Ray config", "set"
    if requirement:
        node, cause = requirement.node, f"because of {requirement.description}"
        fix = "remove that and set"
        if requirement.accelerator_type:
            selector, missing = f"type:{requirement.accelerator_type}", "there is none of that type"
    return (selector,), (
        f"{node.location}: Model '{sanitize_line(name)}' asks for a GPU, {cause}, but {missing}. "
        f"To run it on a CPU, {fix} use_cpu: true."
    )


def _read_count(section: Section, key: str, minimum: int = 1) -> int | None:
    return section[key].parse(key, count(minimum)) if key in section else None


def _read_replica_counts(
    deployment: Section, document: DocumentNode
) -> tuple[dict[str, Setting], dict[str, Any]]:
    """Return the settings for the number of replicas, and Ray's other autoscaling options."""
    count_node, autoscaling = deployment.get("num_replicas"), deployment.get("autoscaling_config")
    node = autoscaling or count_node or document
    num_replicas = _read_count(deployment, "num_replicas")  # It is None for `auto` too.
    if count_node and num_replicas and autoscaling:
        problem = "num_replicas and autoscaling_config both set the number of replicas. Remove one."
        raise count_node.error(problem, "conflicting_options")
    if num_replicas or not (count_node or autoscaling):
        return {"replicas": Setting(num_replicas or 1, node.location)}, {}

    section = autoscaling.as_section("autoscaling_config", _AUTOSCALING_KEYS) if autoscaling else {}
    if (minimum := _read_count(section, "min_replicas", minimum=0)) is None:
        minimum = 1
    default_maximum = _DEFAULT_MAX_REPLICAS if count_node else max(1, minimum)
    maximum = _read_count(section, "max_replicas") or default_maximum
    if minimum > maximum:
        problem = f"min_replicas is {minimum}, which is more than max_replicas, {maximum}."
        raise node.error(problem, "conflicting_options")
    options = _read_numbers(section, _AUTOSCALING_TUNING_KEYS)
    if (initial := _read_count(section, "initial_replicas", minimum=0)) is not None:
        if not minimum <= initial <= maximum:
            problem = f"initial_replicas must be from {minimum} to {maximum}."
            raise section["initial_replicas"].error(problem, "conflicting_options")
        options["initial_replicas"] = initial
    bounds = {"min_replicas": minimum, "max_replicas": maximum}
    return {key: Setting(value, node.location) for key, value in bounds.items()}, options


def _read_numbers(section: Section, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: read_amount(section[key], key) for key in keys if key in section}


def _read_serve_options(deployment: Section) -> dict[str, Any]:
    options = _read_numbers(deployment, _TIMER_KEYS)
    if "name" in deployment:
        options["name"] = deployment["name"].as_text("name")
    if max_ongoing_requests := _read_count(deployment, "max_ongoing_requests"):
        options["max_ongoing_requests"] = max_ongoing_requests
    return options


def _merge_runtime_envs(*runtime_envs: DocumentNode | None) -> dict[str, Any]:
    """Merge `runtime_env` mappings. A later one wins, variable by variable within `env_vars`."""
    merged: dict[str, Any] = {}
    for runtime_env in filter(None, runtime_envs):
        for key, node in runtime_env.as_mapping("runtime_env").items():
            if key == "env_vars":
                variables = {name: v.as_text(name) for name, v in node.as_mapping(key).items()}
                merged[key] = merged.get(key, {}) | variables
            else:
                merged[key] = node.to_python()
    return merged
