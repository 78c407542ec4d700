"""The registry of tool-call formats. To support another, add it to `TOOL_CALL_FORMATS`."""

from berth.protocol.tool_calls.base import ToolCallFormat
from berth.protocol.tool_calls.json_arguments import JsonArguments
from berth.protocol.tool_calls.literal_arguments import LiteralArguments
from berth.protocol.tool_calls.tagged_arguments import TaggedArguments

_JSON = JsonArguments()
_JSON_HEADER = '{"name": "$name", "arguments": '

# These formats have arguments in JSON.
HERMES = ToolCallFormat(
    name="hermes",
    start_marker="<tool_call>",
    headers=(f"\n{_JSON_HEADER}",),
    arguments=_JSON,
    call_ends=("}\n</tool_call>",),
    separator="\n<tool_call>",
    prompt_cues=('<tool_call>\n{"name"',),
)
LLAMA3_JSON = ToolCallFormat(
    name="llama3_json",
    start_marker="<|python_tag|>",
    headers=tuple(
        f'{{{kind}"name": "$name", "{key}": '
        for kind in ("", '"type": "function", ')
        for key in ("parameters", "arguments")
    ),
    arguments=_JSON,
    call_ends=("}",),
    separator="; ",
    end_tokens=("<|eom_id|>",),
    allows_bare_calls=True,
)
MISTRAL_JSON = ToolCallFormat(
    name="mistral_json",
    start_marker="[TOOL_CALLS]",
    list_start="[",
    headers=(_JSON_HEADER,),
    arguments=_JSON,
    call_ends=("}", ', "id": "$id"}'),
    separator=", ",
    list_end="]",
)
MISTRAL = ToolCallFormat(
    name="mistral",
    start_marker="[TOOL_CALLS]",
    headers=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
    arguments=_JSON,
    separator="[TOOL_CALLS]",
)
HARMONY = ToolCallFormat(
    name="harmony",
    headers=tuple(
        f"{address}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for address in (f"{channel} to=functions.$name", f" to=functions.$name{channel}")
        for kind in (" <|constrain|>json", " json", " code", "")
    ),
    arguments=_JSON,
    separator="<|end|><|start|>assistant",
    end_tokens=("<|call|>", "<|return|>"),
)
DEEPSEEK_V3 = ToolCallFormat(
    name="deepseek_v3",
    start_marker="<｜tool▁calls▁begin｜>",
    headers=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
    arguments=_JSON,
    call_ends=("\n```<｜tool▁call▁end｜>",),
    separator="\n",
    list_end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = ToolCallFormat(
    name="deepseek_v31",
    start_marker="<｜tool▁calls▁begin｜>",
    headers=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",),
    arguments=_JSON,
    call_ends=("<｜tool▁call▁end｜>",),
    list_end="<｜tool▁calls▁end｜>",
)
KIMI_K2 = ToolCallFormat(
    name="kimi_k2",
    start_marker="<|tool_calls_section_begin|>",
    headers=("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",),
    arguments=_JSON,
    call_ends=("<|tool_call_end|>",),
    list_end="<|tool_calls_section_end|>",
    call_id="functions.$name:$id",
    ends_reasoning=True,
)
GRANITE = ToolCallFormat(
    name="granite",
    start_marker="<|tool_call|>",
    list_start="[",
    headers=(_JSON_HEADER,),
    arguments=_JSON,
    call_ends=("}",),
    separator=", ",
    list_end="]",
    prompt_cues=("<|tool_call|>",),
)
NEMOTRON_JSON = ToolCallFormat(
    name="nemotron_json",
    start_marker="<TOOLCALL>",
    list_start="[",
    headers=(_JSON_HEADER,),
    arguments=_JSON,
    call_ends=("}",),
    separator=", ",
    list_end="]</TOOLCALL>",
)
MINIMAX_M1 = ToolCallFormat(
    name="minimax_m1",
    start_marker="<tool_calls>",
    headers=(f"\n{_JSON_HEADER}",),
    arguments=_JSON,
    call_ends=("}",),
    list_end="\n</tool_calls>",
)
APERTUS = ToolCallFormat(
    name="apertus",
    start_marker="<|tools_prefix|>",
    list_start="[",
    headers=('{"$name": ',),
    arguments=_JSON,
    call_ends=("}",),
    separator=", ",
    list_end="]<|tools_suffix|>",
    ends_reasoning=True,
)
COHERE = ToolCallFormat(
    name="cohere",
    start_marker="<|START_ACTION|>",
    list_start="[",
    headers=('\n    {"tool_call_id": "$id", "tool_name": "$name", "parameters": ',),
    arguments=_JSON,
    call_ends=("}",),
    separator=",",
    list_end="\n]<|END_ACTION|>",
)
APRIEL = ToolCallFormat(
    name="apriel",
    start_marker="<tool_calls>",
    list_start="[",
    headers=(_JSON_HEADER,),
    arguments=_JSON,
    call_ends=("}", ', "id": "$id"}'),
    separator=", ",
    list_end="]</tool_calls>",
    ends_reasoning=True,
)
GIGACHAT = ToolCallFormat(
    name="gigachat",
    start_marker="<|function_call|>",
    headers=(_JSON_HEADER,),
    arguments=_JSON,
    call_ends=("}",),
    separator="<|function_call|>",
    end_tokens=("<|message_sep|>",),
)
FUNCTIONARY = ToolCallFormat(
    name="functionary",
    start_marker="<function=",
    headers=("$name>",),
    arguments=_JSON,
    call_ends=("</function>",),
    separator="<function=",
    end_tokens=("<|eom_id|>",),
)
INTERNLM = ToolCallFormat(
    name="internlm",
    start_marker="<|action_start|><|plugin|>",
    headers=(f"\n{_JSON_HEADER}", '\n{"name": "$name", "parameters": '),
    arguments=_JSON,
    call_ends=("}<|action_end|>",),
    separator="<|action_start|><|plugin|>",
)
SOLAR = ToolCallFormat(
    name="solar",
    start_marker="<|tool_calls|>",
    headers=("<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",),
    arguments=_JSON,
    call_ends=("<|tool_call:end|>",),
    end_tokens=("<|calls|>",),
)

# These formats have a tag for each argument.
QWEN3_XML = ToolCallFormat(
    name="qwen3_xml",
    start_marker="<tool_call>",
    headers=("\n<function=$name>",),
    arguments=TaggedArguments(
        start="<parameter=$key>", end="</parameter>", closing="</function>", padding="\n"
    ),
    call_ends=("\n</tool_call>",),
    separator="\n<tool_call>",
    may_omit_marker=True,
    ends_reasoning=True,
)
SEED_OSS = ToolCallFormat(
    name="seed_oss",
    start_marker="<seed:tool_call>",
    headers=("\n<function=$name>",),
    arguments=TaggedArguments(start="<parameter=$key>", end="</parameter>", closing="</function>"),
    call_ends=("\n</seed:tool_call>",),
    separator="\n<seed:tool_call>",
)
GLM = ToolCallFormat(
    name="glm",
    start_marker="<tool_call>",
    headers=("$name",),
    arguments=TaggedArguments(
        start="<arg_key>$key</arg_key><arg_value>",
        end="</arg_value>",
        closing="</tool_call>",
        spacing="",
    ),
    separator="<tool_call>",
    end_tokens=("<|observation|>",),
)
MINIMAX_M2 = ToolCallFormat(
    name="minimax_m2",
    start_marker="<minimax:tool_call>",
    headers=('\n<invoke name="$name">',),
    arguments=TaggedArguments(
        start='<parameter name="$key">', end="</parameter>", closing="</invoke>"
    ),
    list_end="\n</minimax:tool_call>",
)
_DSML = TaggedArguments(
    start='<｜DSML｜parameter name="$key" string="true">',
    non_string_start='<｜DSML｜parameter name="$key" string="false">',
    end="</｜DSML｜parameter>",
    closing="</｜DSML｜invoke>",
)
DEEPSEEK_V32 = ToolCallFormat(
    name="deepseek_v32",
    start_marker="<｜DSML｜function_calls>",
    headers=('\n<｜DSML｜invoke name="$name">',),
    arguments=_DSML,
    list_end="\n</｜DSML｜function_calls>",
)
DEEPSEEK_V4 = ToolCallFormat(
    name="deepseek_v4",
    start_marker="<｜DSML｜tool_calls>",
    headers=('\n<｜DSML｜invoke name="$name">',),
    arguments=_DSML,
    list_end="\n</｜DSML｜tool_calls>",
)
DEEPSEEK_V41 = ToolCallFormat(
    name="deepseek_v41",
    start_marker="<｜DSML｜ calls>",
    headers=('\n<｜DSML｜ invoke name="$name">',),
    arguments=TaggedArguments(
        start='<｜DSML｜ parameter name="$key" string="true">',
        non_string_start='<｜DSML｜ parameter name="$key" string="false">',
        end="</｜DSML｜ parameter>",
        closing="</｜DSML｜ invoke>",
    ),
    list_end="\n</｜DSML｜ calls>",
)
MINICPM5 = ToolCallFormat(
    name="minicpm5",
    start_marker="<function name=",
    headers=('"$name">',),
    arguments=TaggedArguments(
        start='<param name="$key">',
        end="</param>",
        closing="</function>",
        spacing="",
        has_cdata=True,
    ),
    separator="\n<function name=",
)
HY_V3 = ToolCallFormat(
    name="hy_v3",
    start_marker="<tool_calls:opensource>",
    headers=("\n<tool_call:opensource>$name<tool_sep:opensource>",),
    arguments=TaggedArguments(
        start="<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>",
        end="</arg_value:opensource>",
        closing="</tool_call:opensource>",
    ),
    list_end="\n</tool_calls:opensource>",
    end_tokens=("<｜hy_eos:opensource｜>",),
)
K2_HORIZON = ToolCallFormat(
    name="k2_horizon",
    start_marker="<ifm|tool_calls>",
    headers=("\n<ifm|tool_call>$name",),
    arguments=TaggedArguments(
        start="<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>",
        end="</ifm|arg_value>",
        closing="</ifm|tool_call>",
    ),
    list_end="\n</ifm|tool_calls>",
)
KIMI_K3 = ToolCallFormat(
    name="kimi_k3",
    start_marker="<|open|>tools<|sep|>",
    headers=('<|open|>call tool="$name" index="$id"<|sep|>',),
    arguments=TaggedArguments(
        start='<|open|>argument key="$key" type="string"<|sep|>',
        non_string_start='<|open|>argument key="$key" type="$type"<|sep|>',
        end="<|close|>argument<|sep|>",
        closing="<|close|>call<|sep|>",
        spacing="",
    ),
    list_end="<|close|>tools<|sep|><|close|>message<|sep|>",
)
MUSE = ToolCallFormat(
    name="muse",
    headers=(' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">',),
    arguments=TaggedArguments(
        start='<atem:parameter name="$key">', end="</atem:parameter>", closing="</atem:invoke>"
    ),
    call_ends=("\n</atem:function_calls>",),
    separator="<|eom|><|start|>assistant",
)

# These formats have literals of their own.
GEMMA4 = ToolCallFormat(
    name="gemma4",
    start_marker="<|tool_call>",
    headers=("call:$name",),
    arguments=LiteralArguments(opening="{", assignment=":", closing="}", has_raw_strings=True),
    call_ends=("<tool_call|>",),
    separator="<|tool_call>",
    end_tokens=("<|tool_response>",),
    ends_reasoning=True,
)
LFM2 = ToolCallFormat(
    name="lfm2",
    start_marker="<|tool_call_start|>",
    list_start="[",
    headers=("$name",),
    arguments=LiteralArguments(opening="(", assignment="=", closing=")"),
    separator=", ",
    list_end="]<|tool_call_end|>",
    prompt_cues=("List of tools: ",),
)
OLMO3 = ToolCallFormat(
    name="olmo3",
    start_marker="<function_calls>",
    headers=("$name",),
    arguments=LFM2.arguments,
    separator="\n",
    list_end="</function_calls>",
)

TOOL_CALL_FORMATS: tuple[ToolCallFormat, ...] = (
    *(HERMES, LLAMA3_JSON, MISTRAL_JSON, MISTRAL, HARMONY, DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2),
    *(GRANITE, NEMOTRON_JSON, MINIMAX_M1, APERTUS, COHERE),
    *(APRIEL, GIGACHAT, FUNCTIONARY, INTERNLM, SOLAR),
    *(QWEN3_XML, SEED_OSS, GLM, MINIMAX_M2, DEEPSEEK_V32, DEEPSEEK_V4, MUSE),
    *(DEEPSEEK_V41, MINICPM5, HY_V3, K2_HORIZON, KIMI_K3),
    *(GEMMA4, LFM2, OLMO3),
)
# The format that a model is asked to use when its template has none.
FALLBACK_FORMAT = HERMES
