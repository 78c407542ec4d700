"""Replays an output through what the input processor prepares for it, with no model or process."""

import json

import tokenizers

from berth.checkpoints.template_sandbox import TemplateError, TemplateSandbox
from berth.inference.entrypoints.routes import make_engine_requests
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.parsing import validate_request
from berth.protocol.requests import ChatRequest, CompletionRequest
from tests.support.checkpoints import SHAPE, write_byte_tokenizer
from tests.support.conversations import render_trusted
from tests.support.engines import make_config
from tests.support.scripted_model import AGENT_TEMPLATE

END = "</s>"


def make_sentencepiece_backend(special_tokens=()):
    """Build a tokenizer like Llama 2's, which puts BOS and a space before every text."""
    pieces = ["<s>", END, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "b", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    backend.add_special_tokens(["<s>", END, *special_tokens])
    return backend


class Replayer:
    """An input processor for a tokenizer with a token for each byte, or else for `backend`."""

    def __init__(
        self, folder, monkeypatch, *, backend=None, words=(), template=AGENT_TEMPLATE, **settings
    ):
        def render(_, source, variables, max_seconds=None):
            if (prompt := render_trusted(source, variables) if variables else "") is None:
                raise TemplateError("it refuses the conversation")
            return prompt

        monkeypatch.setattr(TemplateSandbox, "_run", render)
        write_byte_tokenizer(folder)
        backend = backend or tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
        backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        model_config = {"model_type": "llama", **SHAPE, "eos_token_id": backend.token_to_id(END)}
        (folder / "config.json").write_text(json.dumps(model_config))
        config = make_config(folder, max_model_len=2**16, kv_cache_tokens=2**16, **settings)
        self.processor = InputProcessor(config, backend.get_vocab_size())
        self.tokenizer = self.processor.tokenizer

    def prepare(self, **fields):
        """Return the engine's request for a completion, or for a chat if there are messages."""
        if "messages" in fields:
            request = validate_request(ChatRequest, fields)
        else:
            request = validate_request(CompletionRequest, {"prompt": "a"} | fields)
        ((_, engine_request),) = make_engine_requests(request, self.processor)
        return engine_request

    def encode(self, output):
        """Return the ids of a list of tokens, or of a text for the tokenizer of bytes."""
        if isinstance(output, str):
            return self.tokenizer.encode(output, add_special_tokens=False)
        return [self.tokenizer.token_to_id(token) for token in output]

    def allows(self, request, output):
        """Whether the request's grammar, if it has one, allows this output and then the end."""
        state = request.grammar
        for token_id in [*self.encode(output), *self.encode([END])] if state else ():
            if not state.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                return False
            state = state.advance(token_id)
        return True

    def reply(self, request, output):
        """Return the message that an output gives, after checking that the grammar allows it."""
        assert self.allows(request, output)
        pieces = [request.detokenize(t, i == 0) for i, t in enumerate(self.encode(output))]
        text = b"".join(pieces).decode()
        if not request.make_parser:
            return {"content": text}
        message, parser = request.make_parser().parse_message(text), request.make_parser()
        deltas = [parser.parse_delta(char, last=False) for char in text]
        deltas.append(parser.parse_delta("", last=True))
        for field in ("reasoning_content", "content"):
            assert "".join(d.get(field, "") for d in deltas) == (message.get(field) or "")
        return {field: value for field, value in message.items() if value and field != "role"}
