"""Chooses vLLM's tool-call parser and reasoning parser for a model.

The tables name Berth's formats, which are detected from the chat template. Where vLLM has no parser
for one of them, the gateway parses the reply. tests/vllm checks the tables against a real vLLM.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.config.flags import Flags
from berth.engines.base import ReplicaPlan, ServedModelConfig
from berth.engines.base.install import Version
from berth.engines.base.templates import TEMPLATE_FLAGS
from berth.engines.vllm import versions
from berth.protocol.reasoning import REASONING_FORMATS, ReasoningFormat

_AUTO_CHOICE_FLAGS = ("--enable-auto-tool-choice", "--no-enable-auto-tool-choice")
_REASONING_FORMATS = {each.name: each for each in REASONING_FORMATS}


@dataclass(frozen=True)
class Parser:
    """One of vLLM's parsers, and the models that it suits. An empty condition suits any model.

    Attributes:
        format: The name of the tool-call or reasoning format that it reads.
        name: vLLM's name for it.
        since: The first release that has it and can use it for these models.
        until: The first release that no longer has it.
        model_types: The values of `model_type` that it suits.
        call_formats: For a reasoning parser, the tool-call formats of the families that it suits.
        switch: For a reasoning parser, the template variable that must turn thinking on and off.
        tokens: The tokens without which vLLM refuses to use it.
    """

    format: str
    name: str
    since: Version = ()
    until: Version | None = None
    model_types: tuple[str, ...] = ()
    call_formats: tuple[str, ...] = ()
    switch: str | None = None
    tokens: tuple[str, ...] = ()

    def is_in(self, version: Version) -> bool:
        return self.since <= version and (self.until is None or version < self.until)


_DEEPSEEK_TOKENS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_THINK_TOKENS = ("<think>", "</think>")

# In both tables, a model gets the first parser that suits it and that its vLLM has. Cohere's
# parsers are left out, because they need a package that vLLM does not install.
TOOL_PARSERS = (
    Parser("hermes", "granite4", (0, 18), model_types=("granitemoehybrid",)),
    Parser("hermes", "hermes"),
    Parser("llama3_json", "llama3_json"),
    Parser("mistral_json", "mistral", tokens=("[TOOL_CALLS]",)),
    Parser("mistral", "mistral", tokens=("[TOOL_CALLS]",)),
    Parser("harmony", "openai", (0, 10, 2), model_types=("gpt_oss",)),
    Parser("deepseek_v3", "deepseek_v3", (0, 9), tokens=_DEEPSEEK_TOKENS),
    Parser("deepseek_v31", "deepseek_v31", (0, 10, 2), tokens=_DEEPSEEK_TOKENS),
    Parser("deepseek_v32", "deepseek_v32", (0, 13)),
    Parser("deepseek_v4", "deepseek_v4", (0, 20)),
    Parser("deepseek_v41", "deepseek_v41", (0, 30)),
    Parser("kimi_k2", "kimi_k2", (0, 10)),
    Parser("kimi_k3", "kimi_k3", (0, 27), tokens=("<|open|>",)),
    Parser("granite", "granite"),
    Parser("minimax_m1", "minimax", (0, 10), until=(0, 24)),
    Parser("minimax_m2", "minimax_m2", (0, 11, 1)),
    Parser("minimax_m3", "minimax_m3", (0, 24)),
    Parser("apertus", "apertus", (0, 22)),
    Parser("qwen3_xml", "qwen4", (0, 36), model_types=("qwen4_moe",)),
    Parser("qwen3_xml", "qwen3_coder", (0, 10)),
    Parser("seed_oss", "seed_oss", (0, 10, 2)),
    # Before 0.17, `glm47` keeps the newline that GLM-4.5 writes after a function's name.
    Parser("glm", "glm47", (0, 14), model_types=("glm4_moe_lite", "glm_moe_dsa")),
    Parser("glm", "glm47", (0, 17)),
    Parser("glm", "glm45", (0, 10, 1)),
    Parser("muse", "muse_glimmer", (0, 28)),
    Parser("olmo3", "olmo3", (0, 11, 1)),
    Parser("minicpm5", "minicpm5", (0, 23)),
    Parser("k2_horizon", "k2_horizon", (0, 30)),
    Parser("gemma4", "gemma4", (0, 19)),
    Parser("lfm2", "lfm2", (0, 21), tokens=("<|tool_call_start|>", "<|tool_call_end|>")),
)
REASONING_PARSERS = (
    Parser("harmony", "openai_gptoss", (0, 10, 2), model_types=("gpt_oss",)),
    Parser("gemma4", "gemma4", (0, 19)),
    # Earlier releases have `mistral`, but do not start with it and a transformers tokenizer.
    Parser("mistral", "mistral", (0, 27), tokens=("[THINK]", "[TOOL_CALLS]")),
    Parser("muse", "muse_glimmer", (0, 28)),
    Parser("kimi_k3", "kimi_k3", (0, 27), tokens=("<|open|>",)),
    Parser("seed_oss", "seed_oss", (0, 11), tokens=("<seed:think>", "</seed:think>")),
    Parser("minimax_m3", "minimax_m3", (0, 24), tokens=("<mm:think>", "</mm:think>")),
    # The parsers of `<think>` differ in whether they expect a thought, and in what else ends one.
    *(
        replace(parser, tokens=_THINK_TOKENS)
        for parser in (
            Parser("think", "glm45", (0, 10, 1), call_formats=("glm",)),
            Parser("think", "kimi_k2", (0, 11, 1), call_formats=("kimi_k2",)),
            Parser("think", "minimax_m2", (0, 11, 1), call_formats=("minimax_m2",)),
            Parser("think", "deepseek_v41", (0, 30), call_formats=("deepseek_v41",)),
            Parser("think", "deepseek_v4", (0, 20), call_formats=("deepseek_v4",)),
            Parser(
                "think", "deepseek_v3", (0, 11, 1), call_formats=("deepseek_v31", "deepseek_v32")
            ),
            Parser("think", "nemotron_v3", (0, 17, 1), model_types=("nemotron_h",)),
            Parser("think", "qwen4", (0, 36), model_types=("qwen4_moe",)),
            Parser("think", "qwen3", (0, 9), switch="enable_thinking"),
            Parser("think", "deepseek_r1", (0, 9)),
        )
    ),
)
# Without a reasoning parser, vLLM's parsers of these formats delete the tag that ends a thought, or
# their grammars forbid it.
_NEED_REASONING_PARSER = (
    *("qwen3_xml", "glm", "kimi_k2", "minimax_m2", "minimax_m3", "seed_oss"),
    *("deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41"),
)

# Each model type has its tool-call format and its reasoning format. vLLM writes the prompts of the
# first group with code of its own, even if the checkpoint has a chat template.
_FIXED_FORMATS = {
    "gpt_oss": ("harmony", "harmony"),
    "deepseek_v32": ("deepseek_v32", "think"),
    "deepseek_v4": ("deepseek_v4", "think"),
    "deepseek_v41": ("deepseek_v41", "think"),
    "qwen4_moe": ("qwen3_xml", "think"),
}
# These apply if Berth has no chat template to render.
USUAL_FORMATS: dict[str, tuple[str, str | None]] = {
    **_FIXED_FORMATS,
    **dict.fromkeys(("mistral", "ministral3"), ("mistral", None)),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), ("glm", "think")),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4_exp"), ("qwen3_xml", "think")),
    "gemma4": ("gemma4", "gemma4"),
    "kimi_k2": ("kimi_k2", "think"),
    "kimi_linear": ("kimi_k3", "kimi_k3"),  # Kimi K3's text model has this type.
    "minimax_m2": ("minimax_m2", "think"),
}


@dataclass(frozen=True)
class ParserChoice:
    """Who parses a model's replies.

    Attributes:
        flags: The flags to add to the user's own.
        has_tool_parser: vLLM parses tool calls.
        has_reasoning_parser: vLLM returns reasoning apart from the answer.
        restores_tags: vLLM has a reasoning parser only for the sake of its tool-call parser, so
            Berth puts the reasoning back in the content.
        reasoning_format: None if the model does not think, or if Berth does not know how it does.
    """

    flags: tuple[str, ...]
    has_tool_parser: bool
    has_reasoning_parser: bool
    restores_tags: bool
    reasoning_format: ReasoningFormat | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def choose_parsers(served: ServedModelConfig, plan: ReplicaPlan) -> ParserChoice:
    """Choose the parsers of a text model. A parser that the user has named is never replaced."""
    model, given = _Model.describe(served, plan), plan.flags
    flags: list[str] = []
    notes, warnings = [], []

    own_tool_parser = given.text("--tool-call-parser")
    tool_parser = None if own_tool_parser else model.find(TOOL_PARSERS, model.call_format)
    has_tool_parser = bool(own_tool_parser or tool_parser)
    if tool_parser:
        flags += ["--tool-call-parser", tool_parser.name]
    if has_tool_parser and not given.find(*_AUTO_CHOICE_FLAGS):
        flags.append(_AUTO_CHOICE_FLAGS[0])
    if not has_tool_parser and (warning := _explain_missing_tool_parser(model, served, given)):
        warnings.append(warning)

    # With a parser, vLLM separates the reasoning of every chat, but `<think>` is usually content.
    reasoning = _REASONING_FORMATS.get(model.reasoning_format or "")
    is_wanted = served.splits_reasoning or not (reasoning and reasoning.stays_in_content)
    is_needed = bool(tool_parser) and model.call_format in _NEED_REASONING_PARSER
    is_needed = is_needed and model.version >= versions.TOOL_PARSERS_READ_THOUGHTS
    own_name = _read_reasoning_parser(given)
    has_reasoning_parser, restores_tags = (own_name or "none").lower() != "none", False
    if own_name is None and model.reasoning_format and (is_wanted or is_needed):
        if parser := model.find(REASONING_PARSERS, model.reasoning_format):
            # vLLM combines `hf`, which reads a checkpoint's response template, only with itself.
            flags += ["--reasoning-parser", "hf" if own_tool_parser == "hf" else parser.name]
            has_reasoning_parser, restores_tags = True, not is_wanted
        elif reasoning and is_wanted:
            cause = model.explain_absence(REASONING_PARSERS, reasoning.name)
            notes.append(f"Berth itself separates the model's reasoning, because {cause}.")
    if restores_tags:
        notes.append(
            "vLLM gets a reasoning parser because its tool-call parser needs one. Berth puts the "
            "reasoning back in a chat's content, unless you give --split-reasoning."
        )
    return ParserChoice(
        flags=tuple(flags),
        has_tool_parser=has_tool_parser,
        has_reasoning_parser=has_reasoning_parser,
        restores_tags=restores_tags,
        reasoning_format=reasoning,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


@dataclass(frozen=True)
class _Model:
    """What the choice of a parser depends on. `tokens` is empty if the vocabulary is unknown."""

    version: Version
    model_type: str
    call_format: str | None
    reasoning_format: str | None
    switch: str | None
    tokens: frozenset[str]

    @classmethod
    def describe(cls, served: ServedModelConfig, plan: ReplicaPlan) -> "_Model":
        template, model_type = served.template, served.checkpoint.shape.family
        formats: tuple[str | None, str | None] = USUAL_FORMATS.get(model_type, (None, None))
        switch: str | None = "enable_thinking"
        if template and model_type not in _FIXED_FORMATS:
            calls, reasoning = template.tool_call_format, template.reasoning_format
            formats = (calls.name if calls else None, reasoning.name if reasoning else None)
            switch = template.thinking.switch
        has_other_tokenizer = plan.flags.find("--tokenizer")
        tokens = frozenset() if has_other_tokenizer else served.checkpoint.control_tokens.texts
        return cls(plan.install.version or versions.LATEST, model_type, *formats, switch, tokens)

    def find(self, table: Sequence[Parser], format_name: str | None) -> Parser | None:
        suited = self._list_suited(table, format_name)
        return next((p for p in suited if p.is_in(self.version) and not self._lacks(p)), None)

    def explain_absence(self, table: Sequence[Parser], format_name: str) -> str:
        """Say why `find` returns None."""
        suited = self._list_suited(table, format_name)
        usable = [parser for parser in suited if not self._lacks(parser)]
        if later := [parser.since for parser in usable if parser.since > self.version]:
            release = ".".join(map(str, min(later)))
            return f"a parser for the {format_name} format needs vLLM {release} or later"
        if suited and not usable:
            token = self._lacks(suited[-1])
            return f"vLLM's {suited[-1].name} parser needs the token {token}, which the model lacks"
        return f"this vLLM has no usable parser for the {format_name} format in such a model"

    def _list_suited(self, table: Sequence[Parser], format_name: str | None) -> list[Parser]:
        return [
            parser
            for parser in table
            if parser.format == format_name
            and self.model_type in (parser.model_types or [self.model_type])
            and (not parser.call_formats or self.call_format in parser.call_formats)
            and parser.switch in (None, self.switch)
        ]

    def _lacks(self, parser: Parser) -> str | None:
        """Return a token that the parser needs and the model is known not to have."""
        return next((t for t in parser.tokens if self.tokens and t not in self.tokens), None)


def _explain_missing_tool_parser(
    model: _Model, served: ServedModelConfig, given: Flags
) -> str | None:
    """Return a warning, unless the model has no tool calls of its own, or no chat at all."""
    template = served.template
    has_template = served.checkpoint.chat_templates.tool_use or given.find(*TEMPLATE_FLAGS)
    if model.call_format and (template or model.model_type in _FIXED_FORMATS):
        cause = model.explain_absence(TOOL_PARSERS, model.call_format)
    elif template.supports_tools if template else has_template:
        cause = "Berth does not recognize the format of its calls in the chat template"
    else:
        return None
    if template and template.tool_call_format:
        effect = "Berth parses its tool calls instead, and does not enforce strict tools"
    else:
        effect = "vLLM will refuse requests with tools"
    return (
        f"Model {served.names[0]!r} gets no tool-call parser on vLLM, because {cause}. {effect}. "
        'If your vLLM has a parser for this model, add --engine-args="--tool-call-parser NAME".'
    )


def _read_reasoning_parser(flags: Flags) -> str | None:
    """Return the name of the reasoning parser that the user's flags give, in any spelling."""
    config = "--structured-outputs-config"
    if flag := flags.find("--reasoning-parser", f"{config}.reasoning_parser"):
        return " ".join(flag.values)
    flag = flags.find(config)
    match = flag and re.search(r'"reasoning_parser"\s*:\s*"([^"]*)"', " ".join(flag.values))
    return match[1] if match else None
