"""The environment that points `berth run`'s command at the server, whichever client it uses."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan

_PLACEHOLDER_KEY = "EMPTY"  # OpenAI's and Anthropic's clients refuse to start without a key.
# Claude Code asks for one of Anthropic's models in each of these roles, unless it is told another.
_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET", "HAIKU")),
)
_CLAUDE_CODE_OUTPUT_TOKENS = 32000  # its default `max_tokens`
_MIN_ANNOUNCED_CONTEXT = 65536


def build_client_environ(config: ServeConfig, url: str, plan: PreparedPlan) -> dict[str, str]:
    """Return the inherited variables, with those that the common client libraries read."""
    environ = dict(config.environ)
    environ |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    environ |= dict.fromkeys(("ANTHROPIC_BASE_URL", "OLLAMA_HOST", "OLLAMA_API_BASE"), url)
    # Anthropic's libraries read the second. Claude Code uses only the third without asking.
    key_variables = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    if keys := config.server.api_key:
        environ |= dict.fromkeys((*key_variables, "OLLAMA_API_KEY", "BERTH_API_KEY"), keys[0])
    else:
        environ |= {name: environ.get(name) or _PLACEHOLDER_KEY for name in key_variables}

    contexts = {
        name: model.context
        for served, model in zip(plan.served, plan.models, strict=True)
        for name in served.names
        if served.checkpoint.shape.task == "text"
    }
    if first := next(iter(contexts), None):
        environ |= {v: first for v in _MODEL_VARIABLES if environ.get(v) not in contexts}
        environ = _describe_context(contexts[environ["ANTHROPIC_MODEL"]]) | environ
    return environ | _bypass_proxy(environ, urlsplit(url).hostname or "")


def _describe_context(context: int) -> dict[str, str]:
    """Tell Claude Code the size of the context, so that it compacts its history in time.

    It sets so many tokens aside that in a small context it would compact on every turn. It is
    then better left to compact when the server says that a prompt is too long.
    """
    if context < _MIN_ANNOUNCED_CONTEXT:
        return {}
    return {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(context // 4, _CLAUDE_CODE_OUTPUT_TOKENS)),
    }


def _bypass_proxy(environ: Mapping[str, str], host: str) -> dict[str, str]:
    """Add a host to both spellings of `NO_PROXY`, since programs differ in which they prefer."""
    updated = {}
    for name, other in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
        listed = (environ.get(name) or environ.get(other) or "").strip(", ")
        is_covered = listed == "*" or host in listed.replace(",", " ").split()
        updated[name] = listed if is_covered else f"{listed},{host}".lstrip(",")
    return updated
