"""Turns prompts and sampling parameters into requests that the engine core can run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from berth.inference.config import EngineConfig
from berth.inference.core.request import EngineRequest
from berth.inference.core.scheduler import max_new_tokens_in_cache
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.grammar import GrammarCompiler, OutputConstraint
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.requests import resolve_beam_width
from berth.protocol.tool_calls.base import THINK_START, ParserFactory
from berth.protocol.tool_calls.formats import SPECIAL_TOKENS
from berth.utils.validation import Json

_DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default for /v1/completions.


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation. Its messages and tools are dictionaries in OpenAI's format.

    Attributes:
        tools: The tools that the prompt describes.
        callable_tools: Those that the model may call in this turn. None means all of them.
        template_kwargs: Extra variables for the chat template.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    callable_tools: Sequence[Json] | None = None
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    template_kwargs: Json | None = None


Prompt = str | list[int] | ChatPrompt  # Text to continue, its token ids, or a conversation.


class InputProcessor:
    """Renders and tokenizes prompts, and makes every check that depends on the model.

    Its methods raise `ApiError` for invalid input. Any thread may call them.
    """

    def __init__(self, config: EngineConfig, vocab_size: int) -> None:
        checkpoint = config.checkpoint
        self._config, self._vocab_size = config, vocab_size
        self.tokenizer = tokenizer = Tokenizer(checkpoint.tokenizer())
        self._template = ChatTemplate(checkpoint.chat_templates, checkpoint.special_tokens)
        self._defaults = checkpoint.generation_defaults

        self._eos_ids = {i for i in self._defaults.eos_token_id if 0 <= i < vocab_size}
        # A fine-tuned model often names its end-of-turn token only in the tokenizer's config.
        self._chat_eos_ids = set(self._eos_ids)
        end_of_turn_id = tokenizer.token_to_id(checkpoint.special_tokens.get("eos_token", ""))
        if end_of_turn_id is not None and end_of_turn_id < vocab_size:
            self._chat_eos_ids.add(end_of_turn_id)
        # Some models have special tokens for tool call and reasoning tags. Parsers need their text.
        self._tag_ids = {
            i for tag, i in tokenizer.special_token_ids.items() if tag in SPECIAL_TOKENS
        }
        self._grammars = GrammarCompiler(tokenizer, vocab_size, self._chat_eos_ids, self._tag_ids)

    def make_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Return the checkpoint's generation defaults, with the overrides that are not None."""
        defaults, temperature = self._defaults, overrides.get("temperature")
        values = defaults.model_dump(exclude={"eos_token_id", "do_sample"})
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
        self._check_token_ids(params.logit_bias, "logit_bias")
        self._check_token_ids(params.stop_token_ids, "stop_token_ids")
        if params.num_beams and params.n > params.num_beams:
            problem = f"it is above the beam width of {params.num_beams}. Raise num_beams."
            raise FieldError("n", problem)
        # A special token has no text in the output, so a stop string that names one needs its id.
        named_ids = (self.tokenizer.special_token_ids.get(text) for text in params.stop)
        stop_ids = params.stop_token_ids.union(
            i for i in named_ids if i is not None and i < self._vocab_size
        )
        params, salt = replace(params, stop_token_ids=stop_ids), cache_salt.encode()
        for index, prompt in sorted(enumerate(prompts), key=lambda each: _rank_prompt(each[1])):
            yield index, self._make_request(prompt, params, salt)

    def _make_request(self, prompt: Prompt, params: SamplingParams, salt: bytes) -> EngineRequest:
        tokenizer, schema = self.tokenizer, params.json_schema
        if isinstance(prompt, ChatPrompt):
            text, constraint, make_parser = self._render_chat(prompt, schema)
            token_ids = self._tokenize(text, "messages", add_bos=False)  # The template wrote it.
            eos_ids, detokenize = self._chat_eos_ids, tokenizer.detokenize_message
            default_max_tokens = self._config.max_model_len
        else:
            constraint, make_parser = None if schema is None else OutputConstraint(schema), None
            token_ids = self._tokenize(prompt, "prompt", add_bos=True)
            eos_ids, detokenize = self._eos_ids, tokenizer.detokenize_continuation
            default_max_tokens = max(_DEFAULT_COMPLETION_TOKENS, params.min_tokens)
        if constraint or make_parser:
            eos_ids, detokenize = self._chat_eos_ids, self._detokenize_with_tags

        max_tokens = self._resolve_max_tokens(params, len(token_ids), default_max_tokens)
        stop_ids = params.stop_token_ids if params.ignore_eos else params.stop_token_ids | eos_ids
        params = replace(params, max_tokens=max_tokens, stop_token_ids=stop_ids)
        grammar = self._grammars.compile(constraint) if constraint else None
        return EngineRequest(token_ids, params, detokenize, salt, grammar, make_parser)

    def _render_chat(
        self, chat: ChatPrompt, schema: Json | None
    ) -> tuple[str, OutputConstraint | None, ParserFactory | None]:
        """Render a conversation whose reply must satisfy `schema`, if one is given.

        Returns the prompt, the reply's constraint (None for free text), and a factory of parsers
        for the reply (None if all of it is content).
        """
        template, split_reasoning = self._template, self._config.split_reasoning
        tools = chat.tools if chat.callable_tools is None else chat.callable_tools
        text = template.render(chat.messages, chat.template_kwargs, chat.tools if tools else ())
        # Content that must be JSON cannot hold reasoning, unless the reasoning is split from it.
        may_reason = split_reasoning or schema is None
        constraint = OutputConstraint(
            schema,
            tools,
            template.info.output_format,
            chat.requires_tool_call,
            chat.allows_parallel_calls,
            allows_reasoning=may_reason and (split_reasoning or template.info.supports_thinking),
            starts_in_reasoning=may_reason and text.rstrip().endswith(THINK_START),
            allows_leading_space=self.tokenizer.adds_leading_space,
        )
        make_parser = None
        if tools or split_reasoning:
            make_parser = constraint.tool_call_format.parser_factory(
                [tool["function"]["name"] for tool in tools],
                split_reasoning=split_reasoning,
                starts_in_reasoning=constraint.starts_in_reasoning,
                allow_bare=constraint.allows_bare_calls,
            )
        return text, constraint if tools or schema is not None else None, make_parser

    def _detokenize_with_tags(self, token_id: int, is_first: bool) -> bytes:
        if token_id in self._tag_ids:
            return self.tokenizer.token_to_bytes(token_id)
        return self.tokenizer.detokenize_message(token_id, is_first)

    def _tokenize(self, prompt: str | list[int], field: str, *, add_bos: bool) -> list[int]:
        max_model_len = self._config.max_model_len
        if isinstance(prompt, str) and not self.tokenizer.is_surely_longer(prompt, max_model_len):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_bos)
        if isinstance(prompt, str) or len(prompt) >= max_model_len:
            unit = "characters" if isinstance(prompt, str) else "tokens"
            raise FieldError(
                field,
                f"a prompt of {len(prompt)} {unit} is too long for this model's context of "
                f"{max_model_len} tokens, which must also hold the output. Shorten the prompt.",
                code="context_length_exceeded",
            )
        if not prompt:
            raise FieldError(field, "the prompt is empty. The model needs at least one token.")
        self._check_token_ids(prompt, field)
        return prompt

    def _check_token_ids(self, token_ids: Iterable[int], field: str) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self._vocab_size:
                # Python refuses to format an integer with thousands of digits.
                subject = f"token id {token_id}" if abs(token_id) < 2**63 else "a token id"
                raise FieldError(field, f"{subject} is outside 0 to {self._vocab_size - 1}.")

    def _resolve_max_tokens(self, params: SamplingParams, prompt_len: int, default: int) -> int:
        """Return the limit on new tokens, so that the request fits the context and the KV cache.

        A limit that is missing, or beyond the context, is lowered to as many tokens as fit. Any
        other limit is kept exactly, or the request is refused.
        """
        fits_context = self._config.max_model_len - prompt_len
        fits_cache = max_new_tokens_in_cache(self._config.num_blocks, prompt_len, params.num_seqs)
        max_tokens = min(default if params.max_tokens is None else params.max_tokens, fits_context)
        is_exact = params.max_tokens is not None and params.max_tokens <= fits_context
        if max_tokens > fits_cache and (is_exact or fits_cache < max(params.min_tokens, 2)):
            raise FieldError(
                "num_beams" if params.is_beam_search else "n",
                f"{params.num_seqs} sequences of up to {max_tokens} new tokens do not fit in the "
                f"KV cache of {self._config.kv_cache_tokens} tokens. Request fewer sequences or at "
                f"most {fits_cache} new tokens, or serve with a larger --kv-tokens.",
            )
        return min(max_tokens, fits_cache)


def _rank_prompt(prompt: Prompt) -> tuple[bool, int]:
    """Return a sort key that puts token ids before text, and long prompts before short ones."""
    return isinstance(prompt, str), 0 if isinstance(prompt, ChatPrompt) else -len(prompt)
