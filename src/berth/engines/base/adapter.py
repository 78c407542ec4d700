"""`EngineAdapter`: the one object through which the rest of Berth uses an engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.shape import ModelShape
from berth.config.settings import DeploymentConfig
from berth.engines.base.errors import COMMON_CAUSES, FailureDiagnosis, diagnose_exit
from berth.engines.base.flags import FlagTable
from berth.engines.base.install import EngineInstall, InstallFinder
from berth.engines.base.memory import MemoryEstimator
from berth.engines.base.replica import LaunchCommand, ReplicaPlan, ServedModelConfig
from berth.engines.base.support import EngineCapabilities, EnginePriority, Supported, Unsupported
from berth.engines.base.templates import TEMPLATE_FLAGS
from berth.engines.base.translate import RequestTranslator
from berth.hardware.inventory import Device

FORMAT_TITLES = {"safetensors": "safetensors", "gguf": "GGUF"}  # As written in a sentence.


class EngineAdapter(ABC):
    """Everything that Berth knows about one engine. An adapter holds no state.

    The methods are in the order of a replica's life: choosing the engine, reading its flags,
    estimating memory, starting the process, sending it requests, and explaining its exit.

    Attributes:
        name: The value of `--engine`, which is also the name of the engine's package.
        title: The engine's name in a sentence.
        models_summary: The models that the engine runs, as `berth engines` shows them.
        beams_summary: The engine's support for beam search, as `berth engines` shows it.
        api_key_variable: The environment variable from which the engine reads its API key. A flag
            would show the key in the process list.
        no_progress_flags: Engine flags that turn off the translator's `progress_route`.
        no_image_flags: Engine flags that turn off a model's image encoder.
        remote_code_flag: The flag that lets the engine run a checkpoint's own code, if it can.
        failure_causes: Patterns in the engine's log, each with the cause that it suggests.
        bad_input_status: The exit status, if any, with which the engine rejects a model's files.
        capabilities: What the planner and the gateway may assume, in place of the engine's name.
        finder: Finds the engine's installations, and says how to add one.
        flag_table_class: Describes the engine's command-line flags.
        estimator_class: Estimates the memory of a replica.
        translator_class: Writes requests in the fields of the engine's HTTP API.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    models_summary: ClassVar[str]
    beams_summary: ClassVar[str]
    api_key_variable: ClassVar[str]
    no_progress_flags: ClassVar[tuple[str, ...]] = ()
    no_image_flags: ClassVar[tuple[str, ...]] = ()
    remote_code_flag: ClassVar[str | None] = None
    failure_causes: ClassVar[Mapping[str, str]] = COMMON_CAUSES
    bad_input_status: ClassVar[int | None] = None
    capabilities: ClassVar[EngineCapabilities]
    finder: ClassVar[InstallFinder]
    flag_table_class: ClassVar[type[FlagTable]]
    estimator_class: ClassVar[type[MemoryEstimator]]
    translator_class: ClassVar[type[RequestTranslator]]

    def unsupported_reason(self, checkpoint: Checkpoint, config: DeploymentConfig) -> str | None:
        """Return why the engine cannot run the model on any device, or None if it may."""
        shape = checkpoint.shape
        if shape.task not in self.capabilities.tasks:
            return f"Berth does not run {shape.task} models on {self.title}"
        if shape.format not in self.capabilities.formats:
            needed = " or ".join(FORMAT_TITLES[name] for name in self.capabilities.formats)
            return f"{_describe_format(shape)}, and {self.title} needs {needed}"
        return None

    def find_known_architecture(self, checkpoint: Checkpoint) -> str | None:
        """Name the model's architecture, if the engine is known to implement it.

        `unsupported_reason` may pass a model that the engine turns out to lack. So Berth promises
        that an engine can run a model only if this confirms it.
        """
        return None

    def supports(
        self,
        checkpoint: Checkpoint,
        config: DeploymentConfig,
        device: Device,
        install: EngineInstall | None = None,
    ) -> Supported | Unsupported:
        """Say whether the engine can run the model on the device, and how well it suits it.

        This does no I/O and never raises: the estimator of the engine that wins reports any bad
        settings. Without `install`, the answer assumes that a suitable build is installed.

        The planner reuses the answer for similar devices, so it may depend only on the device's
        backend, name, architecture, free memory and `is_slice`.
        """
        if reason := self.unsupported_reason(checkpoint, config):
            return Unsupported(reason)
        install = install or EngineInstall(self.name, self.name, (device.backend,), assumed=True)
        support = self._supports_device(checkpoint, config, device, install)
        if config.engine and isinstance(support, Supported):
            return replace(support, reason="you chose it")
        return support

    def _supports_device(
        self,
        checkpoint: Checkpoint,
        config: DeploymentConfig,
        device: Device,
        install: EngineInstall,
    ) -> Supported | Unsupported:
        """Implement `supports`, for a model that has passed `unsupported_reason`."""
        return Supported(EnginePriority.DEFAULT, _describe_format(checkpoint.shape))

    def install_problem(
        self, install: EngineInstall, plan: ReplicaPlan | None = None
    ) -> str | None:
        """Return what must be repaired before the installation can start a replica, or None."""
        return None

    def describe_install(self, install: EngineInstall) -> str:
        """Name an installation in a plan, as in `vLLM 0.19.0 (/usr/bin/vllm)`."""
        location = "assumed to be installed" if install.assumed else install.program
        return " ".join(filter(None, [self.title, install.version_text, f"({location})"]))

    def flag_table(self, install: EngineInstall | None, environ: Mapping[str, str]) -> FlagTable:
        """Return the engine's flags. For a real installation, this runs its `--help`."""
        if install is None or install.assumed or not self.capabilities.takes_flags:
            return self.flag_table_class()
        return self.flag_table_class(self.flag_table_class.read_options(install, environ))

    def borrowed_flag_table(self, checkpoint: Checkpoint) -> FlagTable | None:
        """If the engine has no flags, return those of the engine that a recipe would assume."""
        return None

    def absorb_flags(self, config: DeploymentConfig) -> DeploymentConfig:
        """Move the engine flags that duplicate one of Berth's options into that option."""
        return self.flag_table_class.absorb(config) if self.capabilities.takes_flags else config

    def estimator(
        self, checkpoint: Checkpoint, config: DeploymentConfig, install: EngineInstall
    ) -> MemoryEstimator:
        """Return a memory estimator. Raise InputError for settings that the engine cannot take."""
        return self.estimator_class(checkpoint, config, install)

    @abstractmethod
    def build_command(
        self, served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
    ) -> LaunchCommand:
        """Build the command that starts a replica. The controller appends `--port PORT`."""

    def build_conversion_command(self, plan: ReplicaPlan) -> LaunchCommand | None:
        """Build a command that converts the downloaded weights for a prepared replica, and exits.

        The replica then starts quickly. None means that the engine keeps no converted weights.
        """
        return None

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        """Describe a replica in the `Serving ...` line, given its response on `/health`."""
        return f"{self.title}, {plan.backend}"

    def translator(self) -> RequestTranslator:
        """Return a translator that knows the engine's API, and nothing about a model."""
        return self.translator_class()

    def model_translator(self, served: ServedModelConfig, plan: ReplicaPlan) -> RequestTranslator:
        """Return a translator that also fits requests to the model's chat template."""
        template = served.template
        parser_flags = set(self.flag_table_class.template_flags).difference(TEMPLATE_FLAGS)
        if template and plan.flags.find(*parser_flags):  # The user has ruled out the tool fallback.
            template = replace(template, supports_tools=True, supports_tool_history=True)
        return self.translator_class(
            template,
            served.splits_reasoning,
            plan.context,
            control_tokens=served.checkpoint.control_tokens,
            escapes_special_tokens=served.escapes_special_tokens,
        )

    def takes_images(self, checkpoint: Checkpoint, plan: ReplicaPlan) -> bool:
        """Return whether the replica reads the images in a chat."""
        return checkpoint.has_vision and not plan.flags.find(*self.no_image_flags)

    def reports_progress(self, plan: ReplicaPlan) -> bool:
        """Return whether the watchdog can see the replica's progress between its responses."""
        return not plan.flags.find(*self.no_progress_flags)

    def diagnose(self, plan: ReplicaPlan, status: int, log: Sequence[str]) -> FailureDiagnosis:
        """Explain why a replica's process ended, from its exit status and its last log lines."""
        return diagnose_exit(status, log, self.failure_causes, self.bad_input_status)


def _describe_format(shape: ModelShape) -> str:
    return f"the checkpoint is in {FORMAT_TITLES[shape.format]} format"
