"""Valid bodies for each API's routes, with most of their fields set, for the fuzzer to mutate."""

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/a"}},
        "b": {"anyOf": [{"type": "string", "pattern": "^a+$"}, {"enum": [1, None]}]},
    },
    "required": ["a"],
    "$defs": {"a": {"type": "integer", "minimum": 0}},
}
_CASES = [
    {"type": "object", "properties": {"kind": {"const": kind}}, "required": []} for kind in "ab"
]
SCHEMAS = [
    SCHEMA,
    {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": {"oneOf": _CASES}}},
    {"propertyNames": {"enum": ["a"], "format": "uuid"}, "additionalProperties": {"not": {}}},
    {"propertyNames": {"pattern": "^(?!a)"}, "minProperties": 2, "allOf": _CASES[:1]},
    {"type": ["array", "number"], "uniqueItems": True, "prefixItems": [True], "maximum": 1e300},
]
GBNF_PIECES = [
    *('"a"', '""', '"\\ud800"', "[a-c]", "[^]", "[b-a]", "<[1]>", "!<s>", "root", " b", "\nb ::= "),
    *("{2}", "{0,}", *' .()|*+?{}"#'),
]
_FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_USER = {"role": "user", "content": "Hi"}
_PREFILL = {"role": "assistant", "content": "<think>So"}
_CALL = {"name": "f", "arguments": "{}"}
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 4, "seed": -1, "repeat_penalty": 1.1}
_GRAMMAR = 'root ::= "a" [b-c]+ root?'
_TEXT = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}

_CHATS = [
    {
        "messages": [
            {"role": "developer", "content": [_TEXT]},
            _USER,
            {"role": "assistant", "function_call": _CALL},
            {"role": "function", "name": "f", "content": "1"},
        ],
        **{"functions": [_FUNCTION], "function_call": {"name": "f"}, "stream": True},
        **{"reasoning": {"effort": "low"}, "thinking": {"type": "enabled"}, "think": True},
    },
    {
        **{"messages": [_USER, _PREFILL], "continue_final_message": True, "guided_json": SCHEMA},
        **{"logprobs": 2, "logit_bias": [[1, False]], "n_predict": -1, "stop_sequences": ["a"]},
        **{"chat_template_kwargs": {"enable_thinking": True}, "split_reasoning": True},
    },
    {"messages": [_USER], "structured_outputs": {"choice": ["a", "b"]}, **_SAMPLING},
    {"messages": [_USER], "tools": _TOOLS, "tool_choice": "any", "reasoning_effort": "none"},
]
_COMPLETIONS = [
    {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "max_tokens": 0, "prompt_logprobs": 1},
    {"prompt": "a", "suffix": "b", "guided_regex": "a+", "include_stop_str_in_output": True},
    {"prompt": ["a", "b"], "grammar": _GRAMMAR, "n_cmpl": 2, "logit_bias": {"1": 2}, "stop": "a"},
]
_RESPONSES = [
    {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "berth:"},
            {"type": "function_call", "call_id": "1", "namespace": "n", **_CALL},
            {"type": "function_call_output", "call_id": "1", "output": "1"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": []},
            {"type": "tool_search_call", "arguments": {}},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "g"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **_FUNCTION}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "a"}},
            {"type": "tool_search", "execution": "client"},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "custom", "name": "c"},
        **{"stream": True, "include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}},
    },
    {
        **{"input": "Hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        **{"reasoning": {"effort": "high"}, "truncation": "auto", "top_logprobs": 1},
        **{"max_output_tokens": 9, "previous_response_id": None, "num_beams": 1},
    },
]
_MESSAGES = [
    {
        "system": [_TEXT],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "a"}}, _TEXT],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "So", "signature": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": []}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": False}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        **{"max_tokens": 9, "stream": True, "metadata": {"user_id": "a"}},
    },
    {
        **{"messages": [_USER, _PREFILL], "max_tokens": 2048, "stop_sequences": ["a"]},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
]
_OLLAMA = {"model": "m:latest", "keep_alive": "5m", "options": {"num_ctx": 64, **_SAMPLING}}
_OLLAMA_CHATS = [
    {
        "messages": [
            _USER | {"images": []},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f", "content": "1"},
        ],
        **{"tools": _TOOLS, "think": "low", **_OLLAMA},
    },
    {"messages": [_USER], "format": SCHEMA, "stream": False, "logprobs": True, **_OLLAMA},
]
_OLLAMA_PROMPTS = [
    {"prompt": "a", "system": "b", "format": "json", "think": False, **_OLLAMA},
    {"model": "m", "prompt": "a", "raw": True, "options": {"stop": ["a"], "num_predict": -2}},
    {"prompt": "a", "suffix": "b", "context": [1], "template": "", **_OLLAMA},
    {"prompt": "a", "context": [1, 2], "stream": False, **_OLLAMA},
]

BODIES = {
    "/v1/chat/completions": _CHATS,
    "/v1/completions": _COMPLETIONS,
    "/v1/embeddings": [{"model": "e", "content": ["a"], "truncate": True, "prompt_name": ""}],
    "/v1/fim/completions": [{"prompt": "a", "suffix": "b", "random_seed": 1, "stream": True}],
    "/v1/responses": _RESPONSES,
    "/v1/responses/input_tokens": _RESPONSES,
    "/v1/responses/compact": [{"model": "m", "input": _RESPONSES[0]["input"]}],
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/api/chat": _OLLAMA_CHATS,
    "/api/generate": _OLLAMA_PROMPTS,
    "/api/embed": [_OLLAMA | {"model": "e", "input": ["a"], "truncate": True, "dimensions": 0}],
    "/api/embeddings": [_OLLAMA | {"model": "e", "prompt": "a"}],
    "/completion": [
        {"prompt": "a", "n_probs": 1, "response_fields": ["timings/prompt_n"], **_SAMPLING},
        {"prompt": [1, 2], "json_schema": SCHEMA, "samplers": ["top_k"], "stream": True},
    ],
    "/infill": [{"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]}],
    "/tokenize": [
        {"content": "a", "add_special": True, "with_pieces": True, "parse_special": False},
        {"prompt": "a", "return_token_strs": True},
        *_CHATS[:2],
    ],
    "/detokenize": [{"tokens": [1, 2]}],
    "/apply-template": _CHATS[:2],
}
