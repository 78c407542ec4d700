"""Runs in vLLM's own Python: feeds texts to its parsers, as its server does, and reports on each.

python run_parsers.py CASES.json REPORT.json
"""

import json
import re
import sys
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.version import __version__


def build_tokenizer(added):
    """A token for each byte, and one for each marker."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def parse(case):
    tokenizer, variables = (
        build_tokenizer(case["tokens"]),
        {"enable_thinking": True, "thinking": True},
    )
    parser_class = ParserManager.get_parser(
        case.get("tool_parser"), case.get("reasoning_parser"), enable_auto_tools=True
    )
    request = ChatCompletionRequest(
        messages=[], tools=case.get("tools"), chat_template_kwargs=variables
    )
    parser = parser_class(tokenizer, request.tools, chat_template_kwargs=variables)
    if "text" not in case:
        return {}
    ids = tokenizer.encode(case["text"])
    reasoning, content, calls = parser.parse(
        case["text"], request, enable_auto_tools=True, model_output_token_ids=ids
    )
    calls = [[call.name, json.loads(call.arguments)] for call in calls or ()]
    return {
        "reasoning": (reasoning or "").strip(),
        "content": (content or "").strip(),
        "calls": calls,
    }


def report(case):
    try:
        return parse(case)
    except Exception as error:
        return {"error": repr(error)}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    result = {
        "version": [int(number) for number in re.findall(r"\d+", __version__)[:3]],
        "tool_parsers": ToolParserManager.list_registered(),
        "reasoning_parsers": ReasoningParserManager.list_registered(),
        "cases": {key: report(case) for key, case in cases.items()},
    }
    Path(sys.argv[2]).write_text(json.dumps(result))
