"""A complete adapter for `tinyserve`, a made-up OpenAI-compatible server for GGUF files on a CPU.

In a real engine's package, each of these classes usually has its own module.
"""

from typing import ClassVar

from berth.engines import base
from berth.engines.base.install import InstallFinder
from berth.engines.base.memory import count_shortfall
from berth.engines.base.translate import build_openai_body, reject_fields
from berth.utils.units import MIB


class TinyFinder(InstallFinder):
    """Berth looks for `program_name` on PATH and in `--engine-path`."""

    program_name = "tinyserve"

    def inspect(self, programs, inventory, environ):
        return [base.EngineInstall("tiny", str(program), ("cpu",)) for program in programs], []

    def assume(self, inventory):
        return [base.EngineInstall("tiny", "tinyserve", ("cpu",), assumed=True)]

    def install_advice(self, backend):
        return "Run `pip install tinyserve`" if backend == "cpu" else "tinyserve has no GPU build"


class TinyFlagTable(base.FlagTable):
    """With these lists, Berth merges the flags from files and the command line, and checks them."""

    engine = "tiny"
    common_spellings = "-s,--seed"
    safe_flags = "seed max-len"
    option_flags: ClassVar = {("--max-len",): "context"}
    reserved_flags: ClassVar = {("--port", "--model"): "Use MODEL and Berth's --port"}


class TinyMemoryEstimator(base.MemoryEstimator):
    """The planner calls `estimate` many times, to find the longest context that fits."""

    def parallel_configs(self):
        return [base.ParallelConfig()]

    def estimate(self, budgets, request):
        attentions = [layer.attention for layer in self.shape.layers if layer.attention]
        token_bytes = sum(2 * a.kv_heads * (a.key_size + a.value_size) for a in attentions)
        kv_tokens = request.contexts * request.context
        usage = base.MemoryUsage(self.shape.stored_bytes, 200 * MIB, kv_tokens * token_bytes)
        return base.MemoryEstimate(
            device_memory=(usage,),
            shortfall_bytes=count_shortfall([usage], budgets),
            kv_tokens=kv_tokens,
            full_contexts=request.contexts,
            max_num_seqs=request.contexts,
            flags=self.flags.plus("--slots", request.contexts),
        )


class TinyTranslator(base.RequestTranslator):
    """A field that the engine would ignore must be refused, so that no answer is silently wrong."""

    passed_fields = frozenset({"typical_p"})  # Any other unknown field is reported as ignored.

    def validate(self, request):
        if (request.requested_beam_width or 1) > 1:
            reject_fields(request, [request.beam_width_field], "tinyserve has no beam search")

    def build_engine_request(self, request, passed):
        return base.TranslatedRequest(passed | build_openai_body(request))


class TinyAdapter(base.EngineAdapter):
    """The default `supports` accepts any model that matches `capabilities`."""

    name = "tiny"
    title = "tinyserve"
    models_summary = "GGUF files, on a CPU"
    beams_summary = "none"
    api_key_variable = "TINYSERVE_API_KEY"
    capabilities = base.EngineCapabilities(formats=("gguf",), tasks=("text",), takes_flags=True)
    finder = TinyFinder()
    flag_table_class = TinyFlagTable
    estimator_class = TinyMemoryEstimator
    translator_class = TinyTranslator

    def build_command(self, served, plan, environ):
        command = [plan.install.program, "--model", str(served.checkpoint.path)]
        command += ["--max-len", str(plan.context), *plan.flags.words()]
        return base.LaunchCommand(command, env={"OMP_NUM_THREADS": str(plan.threads)})


ADAPTER = TinyAdapter()
