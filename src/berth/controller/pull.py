"""What `berth pull` does for one model: plan it, download it, and have its engine convert it."""

import logging
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from berth.checkpoints import converted, usage
from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.store import ModelStore
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller import prepare
from berth.controller.prepare import PreparedPlan
from berth.engines.base import LaunchCommand
from berth.engines.registry import ADAPTERS
from berth.errors import BerthError
from berth.planner.inputs import Machine
from berth.planner.planning import make_plan
from berth.utils.text import sanitize_line, sanitize_text

logger = logging.getLogger(__name__)


def download_and_convert(config: ServeConfig, recipe: Recipe) -> Checkpoint:
    """Download a model, and convert its weights as the plan for this machine needs them.

    A model that cannot run here is still downloaded, since the cache may serve other machines.
    """
    config, name = replace(config, recipes=(recipe,)), sanitize_line(recipe.names[0])
    checkpoint = prepare.resolve_checkpoint(recipe)
    checkpoint.verify()
    repository = checkpoint.repository
    if repository and repository.offline_reason and not repository.is_offline_by_choice:
        reason = sanitize_line(repository.offline_reason)
        logger.warning("The hub gave no answer (%s), so the stored copy is used.", reason)
    machine = prepare.discover_machine(config, [checkpoint])
    try:
        (plan,) = _plan_alone(config, checkpoint, machine).models
    except BerthError as error:
        if not any(each.is_remote for each in checkpoint.with_draft):
            raise
        problem = sanitize_text(str(error))
        logger.warning("%s is being downloaded, but cannot be served here.\n%s", name, problem)
        ModelStore().pull(checkpoint, for_any_engine=True)
        return checkpoint

    adapter = ADAPTERS[plan.engine]
    ModelStore().pull(checkpoint, for_any_engine=adapter.capabilities.downloads_weights)
    command = adapter.build_conversion_command(plan.replicas[0])
    if command and converted.is_cache_enabled():
        with usage.hold([each.path for each in checkpoint.with_draft]):
            _convert(name, checkpoint, command, config.environ)
    return checkpoint


def _plan_alone(config: ServeConfig, checkpoint: Checkpoint, machine: Machine) -> PreparedPlan:
    models = prepare.configure_models(config, [checkpoint], [machine], is_local=True)
    plan = make_plan([model.request for model in models], machine)
    return prepare.build_commands(models, plan, machine.installs)


def _convert(
    name: str, checkpoint: Checkpoint, launch: LaunchCommand, environ: Mapping[str, str]
) -> None:
    """Run an engine's conversion. It checks a copy that exists, and replaces a damaged one."""
    had_copy = _has_converted_weights(checkpoint)
    logger.info("%s for this machine.", "Checking the weights" if had_copy else "Converting")
    result = subprocess.run(
        launch.command,
        env={**environ, **launch.env, "BERTH_LOG_LEVEL": "warning"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    lines = result.stderr.strip().splitlines()
    # An engine that cannot save its copy only warns, because it could still serve the model.
    if result.returncode or (lines and not _has_converted_weights(checkpoint)):
        reason = lines[-1] if lines else f"The engine exited with status {result.returncode}."
        message = f"The weights of {name} were not converted. {reason.removeprefix('berth: ')}"
        raise BerthError(message, code="conversion_failed")
    for line in lines:
        logger.warning("%s", sanitize_line(line))


def _has_converted_weights(checkpoint: Checkpoint) -> bool:
    return all(
        any(path.suffix == ".weights" for path in converted.find_converted_files(each.path))
        for each in checkpoint.with_draft
    )
