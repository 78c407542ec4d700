"""Requests that llama-server answers, as apps and its own manual write them, sloppy ones included.

Each table maps a name to a body, for the scripted agent of `scripted_model`.
"""

from tests.support.tools import WEATHER


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(*messages, **fields):
    return {"messages": list(messages) or [HI], **fields}


def tool(**function):
    return {"type": "function", "function": {"name": "weather", **function}}


HI, THINK, ASK = user("Hi"), user("Think first."), user("What is the weather?")
SYSTEM = {"role": "system", "content": "Be brief."}
CITY = WEATHER["function"]["parameters"]
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "sunny"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
YES_OR_NO = 'root ::= ("yes" | "no") "."'
FLAG = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}

# At this temperature the scripted model wanders among its pieces, so each sampler changes the text.
WANDERING = {"prompt": "Hi", "temperature": 60, "top_k": 4, "top_p": 1, "min_p": 0, "seed": 7}
WANDERING |= {
    "max_tokens": 24,
    "ignore_eos": True,
    "samplers": [
        "temperature",
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
    ],
}
SAMPLERS = {
    "seed": {"seed": 8},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.6},
    "typical_p": {"typical_p": 0.3},
    "top_n_sigma": {"top_n_sigma": 2},
    "xtc": {"xtc_probability": 1, "xtc_threshold": 0.05},
    "dynamic temperature": {"dynatemp_range": 55, "dynatemp_exponent": 4},
    "repeat_penalty": {"repeat_penalty": 3, "repeat_last_n": -1},
    "penalties beyond OpenAI's": {"presence_penalty": 3, "frequency_penalty": -2.5},
    "dry": {
        "dry_multiplier": 5,
        "dry_base": 2,
        "dry_allowed_length": 1,
        "dry_penalty_last_n": -1,
        "dry_sequence_breakers": ["\n"],
    },
    "mirostat": {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.2, "temperature": 20},
    "min_keep": {"top_p": 0.1, "min_keep": 2},
    "order as letters": {"samplers": "pkt", "top_p": 0.9},
    "bias by pairs": {"logit_bias": [[263, 40], [264, False]]},
    "bias by object": {"logit_bias": {"70": 100}},
    "bias by text": {"logit_bias": [["Hello", False], [70, 99.5]]},
    "bias by text in an object": {"logit_bias": {" there": -100}},
}

CHATS = {
    "plain": chat(),
    "streamed": chat(SYSTEM, HI, **STREAM),
    "nulls": chat(stop=None, max_tokens=None, tools=None, seed=None, response_format=None, n=None),
    "empty values": chat(stop=[], tools=[], logit_bias={}, grammar="", user="", response_format={}),
    "empty bias list": chat(logit_bias=[]),
    "unlimited tokens": chat(max_tokens=-1, seed=-1),
    "n_predict": chat(n_predict=2),
    "whole floats": chat(max_tokens=2.0, top_k=40.0, seed=1.0),
    "both limits": chat(max_tokens=2, max_completion_tokens=2),
    "a limit beyond the context": chat(max_tokens=10**6),
    "two choices": chat(n=2),
    "stop string": chat(stop=" there"),
    "stop across tokens": chat(stop=["re, f", "never"], **STREAM),
    "top_p above one": chat(top_p=1.5, min_p=-1),
    "negative temperature": chat(temperature=-1),
    "penalty of zero": chat(repeat_penalty=0, repeat_last_n=0),
    "top_k below minus one": chat(top_k=-5),
    "stream_options without a stream": chat(stream_options={"include_usage": True}),
    "tool_choice without tools": chat(tool_choice="auto", parallel_tool_calls=True),
    "web page": chat(
        stream=True,
        cache_prompt=True,
        reasoning_format="auto",
        timings_per_token=True,
        return_progress=True,
        samplers="edkypmxt",
        dry_penalty_last_n=-1,
        backend_sampling=False,
        max_tokens=-1,
    ),
    "Ollama's options": chat(num_ctx=8192, keep_alive="5m", num_thread=4, use_mmap=True, tfs_z=1),
    "OpenRouter's fields": chat(
        transforms=["middle-out"], provider={"sort": "price"}, usage={"include": True}
    ),
    "OpenAI's fields": chat(
        store=False,
        metadata={"a": "b"},
        service_tier="auto",
        verbosity="low",
        modalities=["text"],
        prediction={"type": "content", "content": "x"},
    ),
    "a slot": chat(id_slot=-1, n_keep=0, t_max_predict_ms=5000),
    "a sampler of the wrong type": chat(typical_p="1", mirostat=False),
    "a number as a user": chat(user=17),
    "logprobs": chat(logprobs=True, top_logprobs=3),
    "many logprobs": chat(logprobs=True, top_logprobs=30),
    "no logprobs": chat(logprobs=False),
    "n_probs": chat(n_probs=2),
    "one text part": chat(
        user([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])
    ),
    "two text parts": chat(user([{"type": "text", "text": "A"}, {"type": "text", "text": "B"}])),
    "no parts": chat(user([]), HI),
    "null content": chat(SYSTEM | {"content": None}, HI),
    "names": chat(SYSTEM | {"name": "rules"}, HI | {"name": "Ann"}),
    "developer": chat(SYSTEM | {"role": "developer"}, HI),
    "system in the middle": chat(HI, assistant("Yes?"), SYSTEM, HI),
    "two users in a row": chat(HI, HI),
    "only a system message": chat(SYSTEM),
    "a role of the template's own": chat({"role": "narrator", "content": "Night."}, HI),
    "an earlier reply sent back": chat(
        HI,
        assistant(
            "Yes?", refusal=None, annotations=[], audio=None, tool_calls=[], function_call=None
        ),
        HI,
    ),
    "prefill": chat(HI, assistant("Hello")),
    "streamed prefill": chat(HI, assistant("Hello"), **STREAM),
    "asked to continue": chat(
        HI, assistant("Hello"), continue_final_message=True, add_generation_prompt=False, **STREAM
    ),
    "asked to continue the content": chat(
        HI,
        assistant("Hello"),
        continue_final_message="content",
        add_generation_prompt=False,
        **STREAM,
    ),
    "no generation prompt": chat(add_generation_prompt=False),
    "thinking": chat(THINK),
    "streamed thinking": chat(THINK, **STREAM),
    "thinking off": chat(THINK, chat_template_kwargs={"enable_thinking": False}),
    "thinking left in the text": chat(THINK, reasoning_format="none"),
    "thinking budget": chat(THINK, thinking_budget_tokens=1, max_tokens=8),
    "reasoning_effort": chat(THINK, reasoning_effort="high"),
    "tool call": chat(ASK, tools=[WEATHER]),
    "streamed tool call": chat(ASK, tools=[WEATHER], tool_choice="auto", **STREAM),
    "required tool call": chat(
        ASK, tools=[WEATHER], tool_choice="required", parallel_tool_calls=True
    ),
    "tool result": chat(ASK, assistant(None, tool_calls=[CALL]), RESULT, tools=[WEATHER]),
    "tool result without ids": chat(
        ASK,
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL["function"]}]},
        {"role": "tool", "name": "weather", "content": "sunny"},
        tools=[WEATHER],
    ),
    "arguments as an object": chat(
        ASK,
        assistant(
            "", tool_calls=[CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
        ),
        RESULT,
    ),
    "tool with no description": chat(ASK, tools=[tool(parameters=CITY, strict=True)]),
    "tool with empty parameters": chat(tools=[tool(description="d", parameters={})]),
    "tool with a space in its name": chat(tools=[tool(name="get weather", parameters=CITY)]),
    "tool with a lookahead": chat(
        tools=[
            tool(
                parameters={"properties": {"h": {"type": "string", "pattern": r"^(?=.{1,9}$)\w+$"}}}
            )
        ]
    ),
    "grammar": chat(grammar=YES_OR_NO, max_tokens=9),
    "json_schema": chat(json_schema=FLAG, max_tokens=9),
    "json_object with a schema": chat(
        response_format={"type": "json_object", "schema": FLAG}, max_tokens=9
    ),
    "OpenAI's schema": chat(
        response_format={"type": "json_schema", "json_schema": {"schema": FLAG}}, max_tokens=9
    ),
    "json_object with a name": chat(
        response_format={"type": "json_object", "name": "x", "schema": FLAG}, max_tokens=9
    ),
    "text format": chat(response_format={"type": "text"}),
}

COMPLETIONS = {
    "plain": {"prompt": "Hi"},
    "streamed": {"prompt": "Hi", "stop": ["re, f"], **STREAM},
    "token ids": {"prompt": [39, 72], "max_tokens": 2},
    "a list of one": {"prompt": ["Hi"], "n": 2, "best_of": 2, "echo": False, "suffix": None},
    "two prompts": {"prompt": ["Hi", "Think first."]},
    "empty prompt": {"prompt": ""},
    "logprobs": {"prompt": "Hi", "logprobs": 2},
    "grammar": {"prompt": "Hi", "grammar": YES_OR_NO},
    "json_schema": {"prompt": "Hi", "json_schema": FLAG},
    "role-play front end": {
        "prompt": "Hi",
        "max_new_tokens": 9,
        "max_tokens": 9,
        "n_predict": 9,
        "rep_pen": 1,
        "repetition_penalty": 1,
        "repeat_penalty": 1,
        "stopping_strings": ["\nAnn:"],
        "stop": ["\nAnn:"],
        "truncation_length": 4096,
        "ban_eos_token": False,
        "skip_special_tokens": False,
        "add_bos_token": True,
        "custom_token_bans": "",
        "banned_strings": [],
        "grammar_string": "",
        "mirostat_mode": 0,
        "top_a": 0,
        "num_beams": 1,
        "length_penalty": 1,
        "early_stopping": False,
        "min_length": 0,
        "logit_bias": [],
        "stream": True,
    },
    **{name: WANDERING | fields for name, fields in SAMPLERS.items()},
}

NATIVE_COMPLETIONS = {
    "plain": {"prompt": "Hi"},
    "streamed": {"prompt": "Hi", "n_predict": 2, "stream": True, "cache_prompt": True},
    "stop word": {"prompt": "Hi", "stop": ["re, f"]},
    "streamed stop word": {"prompt": "Hi", "stop": ["re, f"], "stream": True},
    "tokens": {"prompt": [39, 72], "return_tokens": True},
    "probabilities": {"prompt": "Hi", "n_probs": 3},
    "streamed probabilities": {"prompt": "Hi", "n_probs": 3, "stream": True},
    "two prompts": {"prompt": ["Hi", [39, 72]]},
    "two choices": {"prompt": "Hi", "n_cmpl": 2},
    "tokens and text in one prompt": {"prompt": [39, 72, "Think first.", 70]},
    "prompt as an object": {"prompt": {"prompt_string": "Hi"}},
    "chosen fields": {"prompt": "Hi", "response_fields": ["content"]},
    "schema": {"prompt": "Hi", "json_schema": FLAG, "n_predict": 9},
    "empty schema and grammar": {"prompt": "Hi", "grammar": "", "lora": [], "image_data": []},
    "samplers": WANDERING | {"typical_p": 0.5},
}

SIDES = {"input_prefix": "def add(a, b):\n", "input_suffix": "\nadd(1, 2)"}
INFILLS = {
    "plain": SIDES,
    "streamed": SIDES | {"stream": True, "stop": [" + "]},
    "end of the file": SIDES | {"input_suffix": "", "n_predict": 1},
    "editor plug-in": SIDES
    | {
        "prompt": "  ",
        "input_extra": [{"filename": "a.py", "text": "x = 1\n", "time": 1}, {"text": "y"}],
        "n_indent": 2,
        "top_k": 40,
        "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 5000,
        "id_slot": 0,
    },
    "two choices": SIDES | {"n_cmpl": 2},
}

FLAT_TOOL = {"type": "function", "name": "weather", "description": "d", "parameters": CITY}
CALL_ITEM = {"type": "function_call", "call_id": "c1", **CALL["function"]}
RESPONSES = {
    "text": {"input": "Hi"},
    "streamed": {"input": [SYSTEM, HI], "stream": True, "store": False},
    "instructions": {
        "input": [user([{"type": "input_text", "text": "Hi"}])],
        "instructions": "Be brief.",
    },
    "a limit": {"input": "Hi", "max_output_tokens": 2},
    "thinking": {"input": "Think first.", "reasoning": {"effort": "low", "summary": "auto"}},
    "tool call": {"input": [ASK], "tools": [FLAT_TOOL], "stream": True},
    "tool result": {
        "input": [
            ASK,
            CALL_ITEM,
            {"type": "function_call_output", "call_id": "c1", "output": "sunny"},
        ]
    },
    "an earlier reply": {
        "input": [
            HI,
            {"type": "message", **assistant([{"type": "output_text", "text": "Yes?"}])},
            HI,
        ]
    },
    "llama.cpp's fields": {"input": "Hi", "grammar": YES_OR_NO, "top_k": 1, "max_output_tokens": 9},
    "a stop string": {"input": "Hi", "stop": [" there"]},
}

INPUT_TOOL = {"name": "weather", "description": "d", "input_schema": CITY}
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
MESSAGES = {
    "plain": chat(max_tokens=9, system="Be brief."),
    "no limit": chat(),
    "streamed": chat(max_tokens=2, stream=True, metadata={"user_id": "u"}),
    "system blocks": chat(max_tokens=9, system=[{"type": "text", "text": "Be brief."}]),
    "system message": chat(SYSTEM, HI, max_tokens=9),
    "stop sequence": chat(max_tokens=9, stop_sequences=["re, f"]),
    "streamed stop sequence": chat(max_tokens=9, stop_sequences=["re, f"], stream=True),
    "streamed prefill": chat(HI, assistant("Hello"), max_tokens=9, stream=True),
    "thinking": chat(THINK, max_tokens=2048, thinking={"type": "enabled", "budget_tokens": 1024}),
    "thinking off by the template": chat(
        THINK, max_tokens=9, chat_template_kwargs={"enable_thinking": False}
    ),
    "tool call": chat(ASK, max_tokens=9, tools=[INPUT_TOOL]),
    "streamed tool call": chat(
        ASK, max_tokens=9, tools=[INPUT_TOOL], tool_choice={"type": "any"}, stream=True
    ),
    "tool result": chat(
        ASK,
        assistant([USE]),
        user(
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "c1",
                    "content": [{"type": "text", "text": "sunny"}],
                }
            ]
        ),
        max_tokens=9,
        tools=[INPUT_TOOL],
    ),
    "a high temperature": chat(max_tokens=9, temperature=1.5, top_k=1),
}

REQUESTS = {
    "/v1/chat/completions": CHATS,
    "/chat/completions": {"without the version": chat()},
    "/v1/completions": COMPLETIONS,
    "/completion": NATIVE_COMPLETIONS,
    "/infill": INFILLS,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": {
        "plain": chat(),
        "tools": chat(system="Be brief.", tools=[INPUT_TOOL]),
    },
    "/tokenize": {
        "plain": {"content": "Grüße<|im_end|>"},
        "pieces": {"content": "Grüße", "with_pieces": True, "add_special": True},
        "special tokens as text": {"content": "<|im_end|>", "parse_special": False},
        "nothing": {},
        "tokens and text": {"content": [39, "Hi"]},
    },
    "/detokenize": {"plain": {"tokens": [39, 72, 258]}, "nothing": {"tokens": []}},
    "/apply-template": {
        "plain": chat(SYSTEM, HI),
        "tools": chat(tools=[WEATHER]),
        "prefill": chat(HI, assistant("So")),
    },
}

EMBEDDINGS = [
    {"input": "A cat"},
    {"input": ["A cat", "sat"], "encoding_format": "base64", "user": "u"},
    {"input": [101, 4937, 102], "encoding_format": "float"},
    {"input": [[101, 4937, 102], "sat"], "embd_normalize": -1},
    {"input": "", "input_type": "query"},
]
