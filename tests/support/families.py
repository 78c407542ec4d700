"""What each model family writes, spelled out from its chat template and not by Berth's formats."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family's template, vocabulary and output.

    Attributes:
        template: The template's file name.
        control: Its control tokens, separated by spaces, besides `bos` and the end tokens.
        markers: Its other added tokens, which decode as text.
        words: Ordinary words that must be whole tokens for llama-server's grammar to allow them.
        end: The token that ends an answer.
        call_end: The token that ends a turn with calls, if that is another.
        write_calls: Writes a list of (name, arguments). None if the template has no tools.
        thought: What it writes before the answer when it thinks, with `{}` for the reasoning.
        answer: What it writes around an answer.
        always_thinks: The prompt ends inside the reasoning, or the model never skips it.
        switch: The template variable that must be true for it to think.
    """

    template: str
    control: str
    markers: str = ""
    words: str = ""
    bos: str | None = None
    end: str
    call_end: str | None = None
    write_calls: Callable | None
    has_parallel_calls: bool = True
    thought: str | None = None
    answer: str = "{}"
    always_thinks: bool = False
    switch: str | None = None


def _each(call, separator="", around="{}", argument=None, between=""):
    """Return a writer of calls. Without `argument`, a call's arguments are one JSON object."""

    def write_arguments(arguments):
        if argument is None:
            return json.dumps(arguments)
        return between.join(argument(key, value) for key, value in arguments.items())

    def write(calls):
        texts = [
            call.format(name=name, arguments=write_arguments(arguments), index=index)
            for index, (name, arguments) in enumerate(calls)
        ]
        return around.format(separator.join(texts))

    return write


def _write_gemma_argument(key, value):
    return f'{key}:<|"|>{value}<|"|>' if isinstance(value, str) else f"{key}:{value}"


def _write_dsml_argument(key, value):
    is_string = json.dumps(isinstance(value, str))
    return f'<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n'


_JSON_CALL = '{{"name": "{name}", "arguments": {arguments}}}'
_QWEN = Family(
    template="trl-qwen3.jinja",
    control="<|im_start|> <|endoftext|>",
    markers="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    end="<|im_end|>",
    write_calls=_each(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", "\n"),
    thought="<think>\n{}\n</think>\n\n",
)
_OPEN_THOUGHT = {"thought": "{}\n</think>\n\n", "always_thinks": True}
_QWEN_CODER = replace(
    _QWEN,
    template="trl-qwen3_coder.jinja",
    write_calls=_each(
        "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        "\n",
        argument="<parameter={}>\n{}\n</parameter>\n".format,
    ),
    thought=None,
)
_LLAMA = Family(
    template="trl-llama3_1.jinja",
    control="<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
    bos="<|begin_of_text|>",
    end="<|eot_id|>",
    write_calls=_each('{{"name": "{name}", "parameters": {arguments}}}'),
    has_parallel_calls=False,
)
_MISTRAL = Family(
    template="lcpp-mistralai-Ministral-3-14B-Reasoning-2512.jinja",
    control="[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] "
    "[THINK] [/THINK]",
    bos="<s>",
    end="</s>",
    write_calls=_each("[TOOL_CALLS]{name}[ARGS]{arguments}"),
    thought="[THINK]{}[/THINK]",
)
_DEEPSEEK = Family(
    template="lcpp-deepseek-ai-DeepSeek-V3.1.jinja",
    control="<｜User｜> <｜Assistant｜>",
    markers="<think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜> ｜DSML｜",
    bos="<｜begin▁of▁sentence｜>",
    end="<｜end▁of▁sentence｜>",
    write_calls=_each(
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        around="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    ),
    thought="{}</think>",
    switch="thinking",
)

# The families whose templates are in the reference data.
FAMILIES = {
    "qwen3": _QWEN,
    "qwen3-thinking": replace(_QWEN, template="trl-qwen3_thinking_2507.jinja", **_OPEN_THOUGHT),
    "qwen3-coder": _QWEN_CODER,
    "qwen3.5": replace(_QWEN_CODER, template="lcpp-Qwen3.5-4B.jinja", **_OPEN_THOUGHT),
    "llama3": _LLAMA,
    "llama3-typed": replace(
        _LLAMA,
        template="trl-llama3_2.jinja",
        write_calls=_each('{{"type": "function", "name": "{name}", "parameters": {arguments}}}'),
    ),
    "mistral-nemo": replace(
        _MISTRAL,
        template="lcpp-mistralai-Mistral-Nemo-Instruct-2407.jinja",
        control=_MISTRAL.control.partition(" [SYSTEM_PROMPT]")[0],
        write_calls=_each(
            '{{"name": "{name}", "arguments": {arguments}, "id": "abcdefgh{index}"}}',
            ", ",
            "[TOOL_CALLS][{}]",
        ),
        thought=None,
    ),
    "mistral-small": replace(
        _MISTRAL,
        template="lcpp-Mistral-Small-3.2-24B-Instruct-2506.jinja",
        control=_MISTRAL.control.partition(" [THINK]")[0],
        write_calls=_each("[TOOL_CALLS]{name}[CALL_ID]abcdefgh{index}[ARGS]{arguments}"),
        thought=None,
    ),
    "ministral": _MISTRAL,
    "glm": Family(
        template="lcpp-GLM-4.7-Flash.jinja",
        control="[gMASK] <sop> <|system|> <|assistant|> <|endoftext|>",
        markers=f"{_QWEN.markers} <arg_key> </arg_key> <arg_value> </arg_value>",
        end="<|user|>",
        call_end="<|observation|>",
        write_calls=_each(
            "<tool_call>{name}{arguments}</tool_call>",
            argument="<arg_key>{}</arg_key><arg_value>{}</arg_value>".format,
        ),
        thought="{}</think>",
        always_thinks=True,
    ),
    "gemma4": Family(
        template="lcpp-google-gemma-4-31B-it.jinja",
        control="<|turn> <|think|> <|tool> <tool|> <|channel> <channel|> <|tool_call> <tool_call|> "
        '<tool_response|> <|"|> <eos>',
        words="thought",
        bos="<bos>",
        end="<turn|>",
        call_end="<|tool_response>",
        write_calls=_each(
            "<|tool_call>call:{name}{{{arguments}}}<tool_call|>",
            argument=_write_gemma_argument,
            between=",",
        ),
        thought="<|channel>thought\n{}\n<channel|>",
        switch="enable_thinking",
    ),
    "gpt-oss": Family(
        template="lcpp-openai-gpt-oss-120b.jinja",
        control="<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|endoftext|>",
        bos="<|startoftext|>",
        end="<|return|>",
        call_end="<|call|>",
        write_calls=_each(
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
        ),
        has_parallel_calls=False,
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        always_thinks=True,
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "r1-distill": replace(
        _DEEPSEEK,
        template="trl-deepseek_r1_distill.jinja",
        write_calls=None,
        switch=None,
        **_OPEN_THOUGHT,
    ),
    "kimi-k2": Family(
        template="lcpp-moonshotai-Kimi-K2.jinja",
        control="<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> [EOS]",
        markers="<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        bos="[BOS]",
        end="<|im_end|>",
        write_calls=_each(
            "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
            "<|tool_call_end|>",
            around="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
        ),
    ),
    "granite": Family(
        template="lcpp-ibm-granite-granite-3.3-2B-Instruct.jinja",
        control="<|start_of_role|> <|end_of_role|> <|tool_call|>",
        end="<|end_of_text|>",
        write_calls=_each(_JSON_CALL, ", ", "<|tool_call|>[{}]"),
    ),
}

# The families whose templates are only in llama.cpp's `models/templates`.
MORE_FAMILIES = {
    "devstral": replace(
        _MISTRAL, template="unsloth-mistral-Devstral-Small-2507.jinja", thought=None
    ),
    "nemotron": replace(
        _QWEN_CODER,
        template="NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.jinja",
        thought="{}\n</think>\n",
        always_thinks=True,
    ),
    "lfm2.5": Family(
        template="LFM2.5-8B-A1B.jinja",
        control="<|im_start|>",
        markers="<think> </think> <|tool_call_start|> <|tool_call_end|>",
        bos="<|startoftext|>",
        end="<|im_end|>",
        write_calls=_each(
            "{name}({arguments})",
            ", ",
            "<|tool_call_start|>[{}]<|tool_call_end|>",
            argument=lambda key, value: f"{key}={json.dumps(value)}",
            between=", ",
        ),
        thought="<think>{}</think>",
    ),
    "minimax-m2": Family(
        template="MiniMax-M2.jinja",
        control="]~b]",
        markers="<think> </think> <minimax:tool_call> </minimax:tool_call>",
        bos="]~!b[",
        end="[e~[",
        write_calls=_each(
            '<invoke name="{name}">\n{arguments}</invoke>\n',
            around="<minimax:tool_call>\n{}</minimax:tool_call>",
            argument='<parameter name="{}">{}</parameter>\n'.format,
        ),
        **_OPEN_THOUGHT,
    ),
    "deepseek-v3.2": replace(
        _DEEPSEEK,
        template="deepseek-ai-DeepSeek-V3.2.jinja",
        write_calls=_each(
            '<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>\n',
            around="\n\n<｜DSML｜function_calls>\n{}</｜DSML｜function_calls>",
            argument=_write_dsml_argument,
        ),
    ),
}
