"""Turns prompts and sampling parameters into requests that the engine core can run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from berth.inference.config import EngineConfig
from berth.inference.core.capacity import Capacity
from berth.inference.core.request import EngineRequest
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.output_preparer import OutputPreparer
from berth.inference.text.prompts import ChatPrompt, FimPrompt, Prompt
from berth.inference.text.reply_rules import OutputConstraint
from berth.inference.text.tokenizer import ESCAPE_MARK, Tokenizer, check_token_ids
from berth.protocol.engine_limits import BLOCK_SIZE
from berth.protocol.errors import ContextLengthError, FieldError
from berth.protocol.escaping import TokenEscaper
from berth.protocol.fill_in_middle import find_fim_format, no_fim_tokens_error
from berth.protocol.sampling_fields import resolve_beam_width

_DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default for /v1/completions.
_SUPPRESSION_BIAS = -1e4  # It is finite, since a grammar may allow no other token.


class InputProcessor:
    """Renders and tokenizes prompts, and makes every check that depends on the model.

    Its methods raise `ApiError` for invalid input. Any thread may call them.

    Attributes:
        capacity: What requests must fit in. It is replaced with the scheduler's once the model is
            loaded, since that depends on the model's kinds of layer.
    """

    def __init__(self, config: EngineConfig, vocab_size: int) -> None:
        checkpoint = config.checkpoint
        self._config, self.vocab_size = config, vocab_size
        self.capacity = Capacity({KVCacheSpec(): config.num_blocks})
        self.tokenizer = tokenizer = Tokenizer(checkpoint.tokenizer())
        self._template = ChatTemplate(checkpoint.chat_templates, checkpoint.special_tokens)
        opening_ids = tokenizer.surrounding_ids[0] if checkpoint.implies_chat_bos else []
        self._chat_opening = "".join(
            text for text, i in tokenizer.special_token_ids.items() if i in opening_ids
        )
        control = checkpoint.control_tokens
        self._escaper = TokenEscaper(control.texts, ESCAPE_MARK, control.load_normalizer())
        self._defaults = checkpoint.generation_defaults

        self._eos_ids = {i for i in self._defaults.eos_token_id if 0 <= i < vocab_size}
        self._suppression = {
            i: _SUPPRESSION_BIAS for i in self._defaults.suppress_tokens if 0 <= i < vocab_size
        }
        # A fine-tuned model often names its end-of-turn token only in the tokenizer's config.
        end_of_turn = checkpoint.special_tokens.get("eos_token", "")
        self._outputs = OutputPreparer(
            tokenizer,
            vocab_size,
            self._template.info,
            self._eos_ids.union(self._find_ids([end_of_turn])),
            always_splits_reasoning=config.split_reasoning,
        )
        self._chat_eos_ids = self._outputs.eos_ids
        self._fim_format = fim = find_fim_format(lambda token: bool(self._find_ids([token])))
        self._fim_eos_ids = self._chat_eos_ids.union(self._find_ids(fim.end_tokens if fim else ()))
        self._special_ids = set(tokenizer.special_token_ids.values())

    def make_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Return the checkpoint's generation defaults, with the overrides that are not None."""
        defaults, temperature = self._defaults, overrides.get("temperature")
        values = defaults.model_dump(exclude={"eos_token_id", "suppress_tokens", "do_sample"})
        values |= {name: value for name, value in overrides.items() if value is not None}
        default_width = defaults.num_beams if defaults.num_beams > 1 else None
        width = resolve_beam_width(overrides.get("num_beams"), default_width, temperature)
        if width == 1 and temperature:  # One beam with a temperature asks for sampling.
            width = None
        if width or (temperature is None and not defaults.do_sample):
            values["temperature"] = 0
        values.update(num_beams=width, top_k=max(values["top_k"], 0))
        return SamplingParams(**values)

    def process(
        self, prompts: Sequence[Prompt], params: SamplingParams, cache_salt: str = ""
    ) -> Iterator[tuple[int, EngineRequest]]:
        """Yield each prompt's index and request, doing the work for one prompt at a time.

        Token ids come first and then the longest texts, so that an invalid prompt is found before
        much time is spent on the valid ones.
        """
        check_token_ids(params.logit_bias, self.vocab_size, "logit_bias")
        check_token_ids(params.stop_token_ids, self.vocab_size, "stop_token_ids")
        if params.num_beams and params.n > params.num_beams:
            problem = f"it is above the beam width of {params.num_beams}. Raise num_beams."
            raise FieldError("n", problem)
        # A special token has no text in the output, so a stop string that names one needs its id.
        named_ids = (self.tokenizer.special_token_ids.get(text) for text in params.stop)
        stop_ids = params.stop_token_ids.union(
            i for i in named_ids if i is not None and i < self.vocab_size
        )
        logit_bias, salt = {**params.logit_bias, **self._suppression}, cache_salt.encode()
        params = replace(params, stop_token_ids=stop_ids, logit_bias=logit_bias)
        for index, prompt in sorted(enumerate(prompts), key=lambda each: _rank_prompt(each[1])):
            yield index, self._make_request(prompt, params, salt)

    def render_chat(self, chat: ChatPrompt) -> str:
        """Return a conversation's prompt. It has its special tokens, so none need be added.

        The prompt of an escaped chat may have `ESCAPE_MARK`, which the tokenizer removes.
        """
        return self._render_escaped(self._escape_messages(chat))

    def _escape_messages(self, chat: ChatPrompt) -> ChatPrompt:
        if not chat.escape_special_tokens:
            return chat
        return replace(chat, messages=self._escaper.escape_messages(chat.messages))

    def _render_escaped(self, chat: ChatPrompt) -> str:
        """Tools are escaped only here, since the grammar and the parser need them as they are."""
        variables, tools = chat.template_kwargs, list(chat.tools) if chat.allowed_tools else []
        if chat.escape_special_tokens:
            variables, tools = self._escaper.escape_value([variables, tools])
        text = self._template.render(
            chat.messages,
            variables,
            tools,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        return text if text.lstrip().startswith(self._chat_opening) else self._chat_opening + text

    def _make_request(self, prompt: Prompt, params: SamplingParams, salt: bytes) -> EngineRequest:
        grammar, make_parser = None, None
        if isinstance(prompt, ChatPrompt):
            prompt = self._escape_messages(prompt)
            text = self._render_escaped(prompt)
            pieces = self.tokenizer.encode_pieces(text, add_special_tokens=False)
            token_ids = self._collect_tokens(pieces, params, "messages")
            grammar, make_parser = self._outputs.prepare(prompt, text, params)
            eos_ids, default_max_tokens = self._chat_eos_ids, self._config.max_model_len
            starts_text = not (prompt.continued_text or params.text_constraint)
        else:
            token_ids = self._collect_tokens(self._encode_completion(prompt), params, "prompt")
            if params.json_schema is not None or params.text_constraint:
                constraint = OutputConstraint(params.json_schema, params.text_constraint)
                grammar = self._outputs.grammars.compile(constraint)
            eos_ids, starts_text = self._chat_eos_ids if grammar else self._eos_ids, False
            if isinstance(prompt, FimPrompt):
                eos_ids = self._fim_eos_ids
            default_max_tokens = max(_DEFAULT_COMPLETION_TOKENS, params.min_tokens)

        max_tokens = self._resolve_max_tokens(params, len(token_ids), default_max_tokens)
        stop_ids = params.stop_token_ids if params.ignore_eos else params.stop_token_ids | eos_ids
        params = replace(params, max_tokens=max_tokens, stop_token_ids=stop_ids)
        shown_ids = self._outputs.marker_ids if grammar or make_parser else set()
        if not params.skip_special_tokens:
            shown_ids = self._special_ids
        detokenize = partial(self._detokenize, shown_ids, starts_text)
        continues = isinstance(prompt, ChatPrompt) and prompt.continues_turn
        return EngineRequest(token_ids, params, detokenize, salt, grammar, make_parser, continues)

    def _encode_completion(self, prompt: str | list[int] | FimPrompt) -> Iterator[list[int]]:
        """Yield the tokens of a prompt that is not a conversation, a piece at a time."""
        tokenizer = self.tokenizer
        if isinstance(prompt, list):
            yield prompt
        elif isinstance(prompt, str):
            yield from tokenizer.encode_pieces(prompt, add_special_tokens=True)
        elif not (fim := self._fim_format):
            raise no_fim_tokens_error()
        else:
            yield tokenizer.surrounding_ids[0]
            for token, text in fim.list_sections(prompt.prefix, prompt.suffix, prompt.files):
                yield self._find_ids([token])
                yield from tokenizer.encode_plain_text(text, starts_text=token == fim.prefix)

    def _find_ids(self, tokens: Iterable[str]) -> list[int]:
        """Return the ids of those of the tokens that the model has."""
        token_ids = map(self.tokenizer.token_to_id, tokens)
        return [i for i in token_ids if i is not None and i < self.vocab_size]

    def _detokenize(
        self, shown_ids: set[int], starts_text: bool, token_id: int, is_first: bool
    ) -> bytes:
        """Return a token's bytes. A special token has none, unless it is among `shown_ids`."""
        if token_id in shown_ids:
            return self.tokenizer.token_to_bytes(token_id)
        return self.tokenizer.detokenize_message(token_id, is_first and starts_text)

    def _collect_tokens(
        self, pieces: Iterable[list[int]], params: SamplingParams, field: str
    ) -> list[int]:
        """Join a prompt's tokens, and check them. A prompt that is far too long is not all read."""
        max_model_len = self._config.max_model_len
        token_ids: list[int] = []
        for piece in pieces:
            token_ids += piece
            if len(token_ids) > 2 * max_model_len:
                break
        # The context must also hold the first new token, if there is to be one.
        if len(token_ids) + (params.max_tokens != 0) > max_model_len:
            raise ContextLengthError(field, len(token_ids), max_model_len)
        if not token_ids:
            raise FieldError(field, "the prompt is empty. The model needs at least one token.")
        check_token_ids(token_ids, self.vocab_size, field)
        return token_ids

    def _resolve_max_tokens(self, params: SamplingParams, prompt_len: int, default: int) -> int:
        """Return the limit on new tokens, so that the request fits the context and the KV cache.

        A limit that is missing, or beyond the context, is lowered to as many tokens as fit. Any
        other limit is kept exactly, or the request is refused.
        """
        capacity, num_seqs = self.capacity, params.num_seqs
        field = "num_beams" if params.is_beam_search else "n"
        if num_seqs > (limit := capacity.max_running_seqs):
            raise FieldError(
                field,
                f"the request needs {num_seqs} sequences at once, but this model is served with "
                f"room for {limit}. Request at most {limit}, or serve with a higher --concurrency.",
            )
        spec, fits_cache = capacity.find_tightest_pool(prompt_len, num_seqs)
        num_pool_tokens = capacity.num_blocks.get(spec, 0) * BLOCK_SIZE
        if not fits_cache:
            raise ContextLengthError("prompt", prompt_len, num_pool_tokens)
        fits_context = self._config.max_model_len - prompt_len
        max_tokens = min(default if params.max_tokens is None else params.max_tokens, fits_context)
        is_exact = params.max_tokens is not None and params.max_tokens <= fits_context
        if max_tokens > fits_cache and (is_exact or fits_cache < max(params.min_tokens, 2)):
            cache, fix = "KV cache", "a larger --kv-tokens"
            if num_pool_tokens < self._config.kv_cache_tokens:
                cache, fix = "sliding-window cache", "a higher --concurrency"
            raise FieldError(
                field,
                f"{num_seqs} sequences of up to {max_tokens} new tokens do not fit in the {cache} "
                f"of {num_pool_tokens} tokens. Request fewer sequences or at most {fits_cache} new "
                f"tokens, or serve with {fix}.",
            )
        return min(max_tokens, fits_cache)


def _rank_prompt(prompt: Prompt) -> tuple[bool, int]:
    """Return a sort key that puts token ids before text, and long prompts before short ones."""
    return isinstance(prompt, str), -len(prompt) if isinstance(prompt, str | list) else 0
