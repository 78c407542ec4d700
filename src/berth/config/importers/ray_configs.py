"""Ray Serve LLM's configs, alone or in a Serve file. Reading them needs no Ray."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from berth.config.documents import DocumentNode, normalize_key, read_document
from berth.config.flags import Flags
from berth.config.importers.ray_resources import ReplicaResources, read_amount, read_resources
from berth.config.options import parse_count
from berth.config.precedence import ConfigSource, Priority, Setting
from berth.config.ray_options import RayOptions
from berth.config.recipes import ParsedModels, Recipe, read_setting, resolve_relative_path
from berth.utils.text import sanitize_line

_UNSUPPORTED = ("lora_config", "experimental_configs", "callback_config", "server_cls")
_CONFIG_KEYS = (
    *("model_loading_config", "engine_kwargs", "deployment_config", "runtime_env", "llm_engine"),
    *("use_cpu", "accelerator_type", "accelerator_config", "placement_group_config"),
    *("log_engine_metrics", *_UNSUPPORTED),
)
_TIMERS = (
    *("health_check_period_s", "health_check_timeout_s"),
    *("graceful_shutdown_wait_loop_s", "graceful_shutdown_timeout_s"),
)
_DEPLOYMENT_KEYS = (
    *("name", "num_replicas", "autoscaling_config", "ray_actor_options"),
    *("max_ongoing_requests", "max_queued_requests", *_TIMERS),
)
_SCALING_NUMBERS = (
    *("target_ongoing_requests", "upscale_delay_s", "downscale_delay_s", "look_back_period_s"),
    *("downscale_to_zero_delay_s", "metrics_interval_s", "upscaling_factor", "downscaling_factor"),
)
_SCALING_KEYS = ("min_replicas", "initial_replicas", "max_replicas", *_SCALING_NUMBERS)
_AUTO_MAX_REPLICAS = 100  # Ray's, for `num_replicas: auto`
_FOR_RAY_ALONE = ("proxy_location", "grpc_options", "logging_config", "tracing_config")
_APPLICATION_KEYS = ("name", "route_prefix", "import_path", "args", "runtime_env", "logging_config")
_BUILDERS = ("ray.serve.llm.build_openai_app", "berth.ray.build_openai_app", "berth.ray.build_app")
_OFF_BY_DEFAULT = ("trust_remote_code", "enforce_eager")  # older vLLMs have no flag for off


def is_ray_config(document: DocumentNode) -> bool:
    first = document.content[0] if isinstance(document.content, list) and document.content else None
    content = (first or document).content
    keys = set(map(normalize_key, content)) if isinstance(content, dict) else set()
    return not keys.isdisjoint(("applications", "llm_configs", "model_loading_config"))


def read_ray_file(document: DocumentNode) -> ParsedModels:
    if isinstance(document.content, list):
        return ParsedModels(_read_config_list(document, None))
    keys = set(map(normalize_key, document.entries("a config")))
    if "applications" in keys:
        return _serve_file(document)
    if "llm_configs" in keys:
        return ParsedModels(_arguments(document, None))
    return ParsedModels((read_llm_config(document),))


def _serve_file(document: DocumentNode) -> ParsedModels:
    section = document.section("a Serve file", ("applications", "http_options", *_FOR_RAY_ALONE))
    applications = section["applications"]
    if not isinstance(applications.content, list) or not applications.content:
        raise applications.error("applications should be a list, each with its llm_configs.")
    unused = {key: section[key] for key in _FOR_RAY_ALONE if key in section}
    http = section["http_options"].entries("http_options") if "http_options" in section else {}
    service = {"port": read_setting("port", http.pop("port"))} if "port" in http else {}
    unused |= {f"http_options.{sanitize_line(key)}": value for key, value in http.items()}
    recipes: list[Recipe] = []
    for application in applications.content:
        own = application.section("an application", _APPLICATION_KEYS)
        builder = own["import_path"].text("import_path") if "import_path" in own else ""
        if builder.replace(":", ".") not in _BUILDERS or "args" not in own:
            raise application.error(
                "Berth runs an application whose import_path is ray.serve.llm:build_openai_app, "
                "and whose args hold llm_configs."
            )
        if (prefix := own.get("route_prefix")) and prefix.text("route_prefix") != "/":
            unused["route_prefix"] = prefix
        recipes += _arguments(own["args"], own.get("runtime_env"))
    notes = [
        f"{value.location}: {key} is for Ray's own proxy. Berth serves at the root of --host."
        for key, value in unused.items()
    ]
    recipes[0] = replace(recipes[0], warnings=(*notes, *recipes[0].warnings))
    return ParsedModels(tuple(recipes), service)


def _arguments(arguments: DocumentNode, runtime_env: DocumentNode | None) -> tuple[Recipe, ...]:
    section = arguments.section("args", ("llm_configs",))
    if "llm_configs" not in section:
        raise arguments.error("args needs llm_configs.")
    return _read_config_list(section["llm_configs"], runtime_env)


def _read_config_list(
    configs: DocumentNode, runtime_env: DocumentNode | None
) -> tuple[Recipe, ...]:
    entries = configs.content if isinstance(configs.content, list) else [configs]
    if not entries:
        raise configs.error("llm_configs is empty.")
    return tuple(read_llm_config(_read_entry(entry), runtime_env) for entry in entries)


def _read_entry(entry: DocumentNode) -> DocumentNode:
    """Beside the file that names it, or else in the working directory, where Ray would look."""
    if not isinstance(entry.content, str):
        return entry
    for path in (resolve_relative_path(entry, "llm_configs"), entry.text("llm_configs")):
        if os.path.isfile(path):  # noqa: PTH113 (the method can raise)
            return read_document(Path(path))
    raise entry.error(f"llm_configs names {entry.text('llm_configs')!r}, which is not a file.")


def read_llm_config(document: DocumentNode, outer_env: DocumentNode | None = None) -> Recipe:
    config = document.section("an LLMConfig", _CONFIG_KEYS)
    for key in _UNSUPPORTED:
        if key in config and config[key].content:
            raise config[key].error(f"Berth does not support {key}. Remove it.")
    if (engine := config.get("llm_engine")) and engine.text("llm_engine").lower() != "vllm":
        raise engine.error("llm_engine can only be vLLM. Berth's --engine chooses another.")
    if "model_loading_config" not in config:
        raise document.error("an LLMConfig needs model_loading_config, with a model_id.")
    name, source = _model(config["model_loading_config"])

    settings, flags, warnings = _engine_kwargs(config.get("engine_kwargs"))
    given = config.get("deployment_config")
    deployment = given.section("deployment_config", _DEPLOYMENT_KEYS) if given else {}
    ranks = flags.count("--tensor-parallel-size") or 1
    ranks *= flags.count("--pipeline-parallel-size") or 1
    resources = read_resources(config, deployment.get("ray_actor_options"), min(ranks, 2**14))
    group = config.get("placement_group_config", given or document)
    if resources.gpus and resources.gpus != ranks:
        raise group.error(
            f"placement_group_config holds {resources.gpus} GPUs, and tensor_parallel_size x "
            f"pipeline_parallel_size is {ranks}. Make them agree."
        )
    if resources.gpus:
        settings["tensor_parallel"] = Setting(
            flags.count("--tensor-parallel-size") or 1, group.location
        )
        settings["pipeline_parallel"] = Setting(
            flags.count("--pipeline-parallel-size") or 1, group.location
        )
    if resources.threads:
        settings["threads"] = Setting(resources.threads, group.location)

    counts, autoscaling = _scaling(deployment, document)
    hosting = replace(
        _devices(name, resources, document),
        runtime_env=_runtime_env(outer_env, config.get("runtime_env")),
        deployment=_serve_options(deployment),
        autoscaling=autoscaling,
        max_queue=_max_queue(deployment),
    )
    settings |= counts | {
        "device": Setting(hosting.devices, document.location),
        "hosting": Setting(hosting, (config.get("runtime_env") or outer_env or document).location),
    }
    layer = ConfigSource(Priority.DEPLOYMENT, settings, flags)
    return Recipe(
        source, (name,), config_sources=(layer,), warnings=(*warnings, *resources.warnings)
    )


def _model(value: DocumentNode) -> tuple[str, str]:
    keys = ("model_id", "model_source", "tokenizer_source")
    section = value.section("model_loading_config", keys)
    if "model_id" not in section or not (name := section["model_id"].text("model_id")):
        raise value.error("model_loading_config needs a model_id.")
    given = section.get("model_source", section["model_id"])
    if not isinstance(given.content, str) or "://" in given.content:
        raise given.error(
            "Berth does not support a model_source in cloud storage. Give a hub id, or a folder "
            "that every node has."
        )
    tokenizer = section.get("tokenizer_source")
    if tokenizer and tokenizer.text("tokenizer_source") != given.text("model_source"):
        raise tokenizer.error(
            "Berth does not support tokenizer_source. Save the tokenizer in the model's folder."
        )
    return name, resolve_relative_path(given, "model_source")


def _engine_kwargs(value: DocumentNode | None) -> tuple[dict[str, Setting], Flags, list[str]]:
    """As vLLM's flags. Another engine takes from them what it can."""
    settings, flags, warnings = {}, Flags(), []
    for written, given in value.entries("engine_kwargs").items() if value else ():
        key, plain = normalize_key(written), given.to_python()
        flag = "--" + key.replace("_", "-")
        if key in ("model", "served_model_name"):
            raise given.error(f"engine_kwargs may not hold {key}. Use model_loading_config.")
        if key == "max_model_len":
            context = parse_count(f"{given.location}: {key}", given.text(key), least=-1)
            settings["context"] = Setting(context if (context or 0) > 0 else None, given.location)
        elif key == "distributed_executor_backend":
            warnings.append(
                f"{given.location}: {key} is not used, as Berth chooses it by the nodes."
            )
        elif isinstance(plain, bool):
            words = [flag] if plain else [] if key in _OFF_BY_DEFAULT else [f"--no-{flag[2:]}"]
            flags += Flags.parse(words, given.location, "vllm")
        else:
            values = [json.dumps(plain)] if isinstance(plain, dict) else given.texts(key)
            flags += Flags.parse([flag], given.location, "vllm")
            flags = Flags((*flags.items[:-1], replace(flags.items[-1], values=tuple(values))))
    return settings, flags, warnings


def _devices(name: str, resources: ReplicaResources, document: DocumentNode) -> RayOptions:
    wish = resources.accelerator
    devices, missing = ("gpu",), "there is none"
    if wish and wish.accelerator_type:
        devices, missing = (f"type:{wish.accelerator_type}",), "there is none of that type"
    why = f"by {wish.field}" if wish else "as a Ray config does unless it says otherwise"
    fix = "remove that and set" if wish else "set"
    unmet = (
        f"{(wish.value if wish else document).location}: {sanitize_line(name)} asks for a GPU, {why}, "
        f"and {missing}. To run it on a CPU, {fix} use_cpu: true."
    )
    return RayOptions(
        ("cpu",) if resources.on_cpu else devices,
        "" if resources.on_cpu else unmet,
        resources.others,
        resources.one_node,
    )


def _count(section: Mapping[str, DocumentNode], key: str, least: int = 1) -> int | None:
    value = section.get(key)
    return parse_count(f"{value.location}: {key}", value.text(key), least=least) if value else None


def _scaling(
    deployment: Mapping[str, DocumentNode], document: DocumentNode
) -> tuple[dict[str, Setting], dict[str, Any]]:
    fixed, given = deployment.get("num_replicas"), deployment.get("autoscaling_config")
    count = _count(deployment, "num_replicas")
    if fixed and count and given:
        raise fixed.error("num_replicas and autoscaling_config both set the count. Remove one.")
    if count or not (fixed or given):
        return {"replicas": Setting(count or 1, (fixed or document).location)}, {}
    section = given.section("autoscaling_config", _SCALING_KEYS) if given else {}
    place = (given or fixed or document).location
    least = _count(section, "min_replicas", least=0)
    least = 1 if least is None else least
    most = _count(section, "max_replicas") or (_AUTO_MAX_REPLICAS if fixed else max(1, least))
    options: dict[str, Any] = {
        k: read_amount(section[k], k) for k in _SCALING_NUMBERS if k in section
    }
    if least > most:
        raise (given or document).error(f"min_replicas {least} is above max_replicas {most}.")
    if (initial := _count(section, "initial_replicas", least=0)) is not None:
        if not least <= initial <= most:
            raise section["initial_replicas"].error(
                f"initial_replicas should be {least} to {most}."
            )
        options["initial_replicas"] = initial
    return {"min_replicas": Setting(least, place), "max_replicas": Setting(most, place)}, options


def _serve_options(deployment: Mapping[str, DocumentNode]) -> dict[str, Any]:
    options: dict[str, Any] = {k: read_amount(deployment[k], k) for k in _TIMERS if k in deployment}
    if "name" in deployment:
        options["name"] = deployment["name"].text("name")
    if most := _count(deployment, "max_ongoing_requests"):
        options["max_ongoing_requests"] = most
    return options


def _max_queue(deployment: Mapping[str, DocumentNode]) -> int | None:
    most = _count(deployment, "max_queued_requests", least=-1)
    return 2**30 if most == -1 else most


def _runtime_env(*values: DocumentNode | None) -> dict[str, Any]:
    """The later one wins, variable by variable."""
    merged: dict[str, Any] = {}
    for value in filter(None, values):
        for key, given in value.entries("runtime_env").items():
            if key == "env_vars":
                variables = {name: each.text(name) for name, each in given.entries(key).items()}
                merged[key] = merged.get(key, {}) | variables
            else:
                merged[key] = given.to_python()
    return merged
