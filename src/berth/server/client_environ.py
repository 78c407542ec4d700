"""The environment that points `berth run`'s command at the server, whichever client it uses."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan

_PLACEHOLDER_KEY = "EMPTY"  # OpenAI's and Anthropic's clients refuse to start without a key.
# Claude Code asks for one of Anthropic's models in each of these roles, unless it is told another.
_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU")),
)


def build_client_environ(config: ServeConfig, url: str, plan: PreparedPlan) -> dict[str, str]:
    """Return the inherited variables, with those that the common client libraries read."""
    environ = dict(config.environ)
    environ |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    environ |= dict.fromkeys(("ANTHROPIC_BASE_URL", "OLLAMA_HOST", "OLLAMA_API_BASE"), url)
    key_variables = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
    if keys := config.server.api_key:
        environ |= dict.fromkeys((*key_variables, "OLLAMA_API_KEY", "BERTH_API_KEY"), keys[0])
        if environ.get("ANTHROPIC_AUTH_TOKEN"):  # It would be sent too, and be the one checked.
            environ["ANTHROPIC_AUTH_TOKEN"] = keys[0]
    else:
        environ |= {name: environ.get(name) or _PLACEHOLDER_KEY for name in key_variables}

    text_models = [served for served in plan.served if served.checkpoint.shape.task == "text"]
    if names := [name for served in text_models for name in served.names]:
        environ |= {v: names[0] for v in _MODEL_VARIABLES if environ.get(v) not in names}
    return environ | _bypass_proxy(environ, urlsplit(url).hostname or "")


def _bypass_proxy(environ: Mapping[str, str], host: str) -> dict[str, str]:
    """Add a host to both spellings of `NO_PROXY`, since programs differ in which they prefer."""
    updated = {}
    for name, other in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
        listed = (environ.get(name) or environ.get(other) or "").strip(", ")
        is_covered = listed == "*" or host in listed.replace(",", " ").split()
        updated[name] = listed if is_covered else f"{listed},{host}".lstrip(",")
    return updated
