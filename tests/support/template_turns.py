"""Plays a model whose output is what its own chat template renders for a reply.

The prompt, the grammar and the parser are the built-in engine's, and no weights are needed.
"""

import json
import re
from itertools import takewhile

from berth.inference.sampling.params import SamplingParams
from berth.inference.text.output_preparer import OutputPreparer
from berth.inference.text.prompts import ChatPrompt
from tests.support.conversations import inspect, render_trusted
from tests.support.replies import get_grammars, merge_deltas

THOUGHT = "The user wants a forecast."
_PIECE = re.compile(r"\s*(?:<[^<>]*>|\w+|\S)")


class TemplateModel:
    """Renders prompts, and writes and reads the replies to them, for one template and its tools."""

    def __init__(self, source, tools, *, thinks):
        self.source, self.tools, self.info = source, tools, inspect(source)
        self.variables = self.info.thinking.resolve(thinks, None, {})[0]
        self._tokenizer = tokenizer = get_grammars().tokenizer
        self._eos_id, size = tokenizer.token_to_id("<eos>"), get_grammars().vocab_size
        self._outputs = OutputPreparer(
            tokenizer, size, self.info, {self._eos_id}, always_splits_reasoning=True
        )

    def render(self, messages, *, add_generation_prompt=True):
        messages, tools = self.info.prepare(messages, self.tools)
        variables = {"bos_token": "<s>", "eos_token": "</s>", **self.variables}
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        prompt = render_trusted(self.source, variables | self.info.write_tool_variables(tools))
        assert prompt is not None, "the template refuses the conversation"
        return prompt

    def write(self, messages, reply):
        """Return what the template renders for a reply, after its prompt and before its end."""
        last_text = messages[-1]["content"]
        prompt = self.render(messages).rpartition(last_text)[2]
        turn = self.render([*messages, reply], add_generation_prompt=False)
        turn = turn.rpartition(last_text)[2]
        pairs = zip(_PIECE.finditer(prompt), _PIECE.finditer(turn), strict=False)
        shared = [*takewhile(lambda pair: pair[0][0].strip() == pair[1][0].strip(), pairs)]
        output = turn[shared[-1][1].end() if shared else 0 :]
        if prompt[-1:].isspace():
            output = output.lstrip()
        reasoning = self.info.reasoning_format
        if reasoning and reasoning.is_open(prompt) and reasoning.end not in output:
            # Some templates open the reasoning in a prompt, and remove it from a finished reply.
            output = f"{THOUGHT}\n{reasoning.end}\n{output.removeprefix(THOUGHT)}"
        if reasoning and prompt.rstrip().endswith(reasoning.end):
            output = output.lstrip().removeprefix(reasoning.end)
        return self._remove_end(output)

    def _remove_end(self, output):
        """Remove the end of the turn, for which a model writes an end token."""
        chat = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
        end = self.render(chat, add_generation_prompt=False).rpartition("Hello.")[2].strip()
        if reasoning := self.info.reasoning_format:  # The model itself writes this markup.
            for text in (*reasoning.content_ends, *reasoning.content_starts):
                end = end.removeprefix(text)
        for text in filter(None, (end, *self.info.output_format.end_tokens)):
            output = output.partition(text)[0]
        return output.rstrip()

    def read(self, messages, output, **options):
        """Return the message that a client gets, after checking the grammar and every stream."""
        chat = ChatPrompt(messages, self.tools, template_kwargs=self.variables, **options)
        grammar, make_parser = self._outputs.prepare(chat, self.render(messages), SamplingParams())
        for token_id in [*self._tokenizer.encode(output, add_special_tokens=False), self._eos_id]:
            is_allowed = grammar.compute_bitmask()[token_id // 8] >> token_id % 8 & 1
            assert is_allowed, (
                f"the grammar refuses {self._tokenizer.decode([token_id])} of {output}"
            )
            grammar = grammar.advance(token_id)

        message = make_parser().parse_message(output)
        for pieces in (output, *([output[:cut], output[cut:]] for cut in range(len(output)))):
            parser = make_parser()
            deltas = [parser.parse_delta(piece, last=False) for piece in pieces]
            deltas.append(parser.parse_delta("", last=True))
            assert merge_deltas(deltas) == merge_deltas([message]), pieces
            assert (parser.finish_reason("stop") == "tool_calls") == ("tool_calls" in message)
        return message


def write_reply(content="", calls=(), reasoning=None):
    """Return an assistant's message. `calls` has each call's name and arguments."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        message.setdefault("tool_calls", []).append({"id": f"call_{index}", "function": function})
    return message


def list_calls(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
