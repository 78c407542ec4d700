"""Turns a request into jobs: fills in the model's defaults, and makes the checks that need it."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from berth.checkpoints.generation import read_generation_defaults
from berth.inference.core.request import EngineRequest
from berth.inference.core.scheduler import max_new_tokens_in_cache
from berth.inference.executor_interface import BLOCK_SIZE
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.chat import converse
from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.grammar import OutputConstraint
from berth.inference.text.grammar_compiler import Guidance
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.structured_output import get_response_schema
from berth.protocol.tool_calls.formats import MARKERS

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


class InputProcessor:
    def __init__(
        self,
        folder: Path,
        vocabulary: int,
        context: int,
        cache_blocks: int,
        splits_reasoning: bool = False,
    ) -> None:
        self._splits_reasoning = splits_reasoning
        self.tokenizer = Tokenizer(folder)
        self.context = context
        self._template = ChatTemplate(folder)
        self._defaults = read_generation_defaults(folder)
        self._vocabulary = vocabulary
        self._cache_blocks = cache_blocks

        # Fine-tunes often name their end-of-turn token in the tokenizer alone.
        turn_end = self.tokenizer.token_id(self._template.special_tokens.get("eos_token", ""))
        self._text_ends = {
            token for token in self._defaults.eos_token_id if 0 <= token < vocabulary
        }
        self._turn_ends = set(self._text_ends)
        if turn_end is not None and turn_end < vocabulary:
            self._turn_ends.add(turn_end)
        # Some models have control tokens for the markers of calls and of reasoning.
        self._markers = {t for text, t in self.tokenizer.control_tokens.items() if text in MARKERS}
        self._guidance = Guidance(self.tokenizer, vocabulary, self._turn_ends, self._markers)

    def jobs(self, request: GenerationRequest) -> Iterator[tuple[int, EngineRequest]]:
        """Each prompt's index and job. Those likeliest to be refused, or cheapest, come first."""
        shape, notation = None, None
        if isinstance(request, ChatRequest):
            chat = converse(
                request,
                self._template,
                splits_reasoning=self._splits_reasoning,
                leading_space=self.tokenizer.opens_with_space,
            )
            prompts, shape, notation = [chat.prompt], chat.shape, chat.notation
            field, ends, spell = "messages", self._turn_ends, self.tokenizer.spell_message
            spell = self._spell_marked if shape or notation else spell
            limit = self.context
        else:
            assert isinstance(request, CompletionRequest)
            prompts = request.prompt
            field, ends, spell = "prompt", self._text_ends, self.tokenizer.spell_continuation
            limit = max(_COMPLETION_TOKENS, request.min_tokens)
            if (schema := get_response_schema(request.response_format)) is not None:
                shape, ends, spell = OutputConstraint(schema), self._turn_ends, self._spell_marked

        options = self._options(request, ends, request.token_limit or limit)
        salt = request.cache_salt.encode()
        order = sorted(enumerate(prompts), key=lambda p: (isinstance(p[1], str), -len(p[1])))
        for index, prompt in order:
            tokens = self._tokens(prompt, field)
            max_tokens = self._fit(request, options, len(tokens))
            # Without a seed, equal prompts in one request must still get different draws.
            seed = secrets.randbits(63) if request.seed is None else request.seed
            guide = self._guidance.guide(shape) if shape else None
            own = replace(options, max_tokens=max_tokens, seed=seed, guide=guide)
            yield index, EngineRequest(tokens, own, spell, salt, notation)

    def _spell_marked(self, token: int, first: bool) -> bytes:
        if token in self._markers:
            return self.tokenizer.token_bytes(token)
        return self.tokenizer.spell_message(token, first)

    def _tokens(self, prompt: str | list[int], field: str) -> list[int]:
        limit = f"this model's context of {self.context} tokens must hold an answer as well."
        if isinstance(prompt, str):
            if self.tokenizer.is_far_longer(prompt, self.context):
                problem = f"{len(prompt)} characters is too long: {limit}"
                raise FieldError(field, problem, code="context_length_exceeded")
            # A chat template writes its own opening token.
            prompt = self.tokenizer.encode(prompt, add_special_tokens=field == "prompt")
        if len(prompt) >= self.context:
            problem = f"{len(prompt)} tokens is too long: {limit}"
            raise FieldError(field, problem, code="context_length_exceeded")
        if not prompt:
            raise FieldError(field, "is empty; the model needs at least one token to go on from.")
        self._check_ids(prompt, field)
        return prompt

    def _check_ids(self, tokens: Iterable[int], field: str) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                shown = token if abs(token) < 2**63 else "given"
                raise FieldError(field, f"token id {shown} is outside 0 to {self._vocabulary - 1}.")

    def _options(self, request: GenerationRequest, ends: set[int], limit: int) -> SamplingParams:
        given = {
            name for name in request.model_fields_set if name in type(self._defaults).model_fields
        }
        settings = self._defaults.model_copy(
            update={name: getattr(request, name) for name in given}
        )
        bias = {int(token): value for token, value in request.logit_bias.items()}
        self._check_ids(bias, "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")

        width = request.requested_beam_width
        if width is None and self._defaults.num_beams > 1 and not request.temperature:
            width = self._defaults.num_beams
            if request.n > width:
                raise FieldError(
                    "n", f"is above this model's default num_beams of {width}; set that."
                )
        elif width == 1 and request.temperature:
            width = None

        # A stop string that names a control token would never be found in the text.
        named = [
            t for text in request.stop if (t := self.tokenizer.control_tokens.get(text)) is not None
        ]
        stop_tokens = {*request.stop_token_ids, *named, *(() if request.ignore_eos else ends)}

        greedy = width or (not settings.do_sample and request.temperature is None)
        return SamplingParams(
            max_tokens=limit,
            min_tokens=request.min_tokens,
            choices=request.n,
            stop=tuple(request.stop),
            stop_tokens=frozenset(token for token in stop_tokens if token < self._vocabulary),
            stream=request.stream,
            top_logprobs=request.num_top_logprobs,
            logit_bias=bias,
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            temperature=0 if greedy else settings.temperature,
            top_k=max(settings.top_k, 0),
            top_p=settings.top_p,
            min_p=settings.min_p,
            num_beams=width,
            length_penalty=settings.length_penalty,
            early_stopping=settings.early_stopping,
        )

    def _fit(self, request: GenerationRequest, options: SamplingParams, prompt_tokens: int) -> int:
        """A limit that was left out, or lies beyond the context, means "as many as fit"."""
        in_context = self.context - prompt_tokens
        in_cache = max_new_tokens_in_cache(self._cache_blocks, prompt_tokens, options.width)
        max_tokens = min(options.max_tokens, in_context)
        exact = request.token_limit is not None and request.token_limit <= in_context
        if max_tokens > in_cache and (exact or in_cache < max(request.min_tokens, 2)):
            field = (request.beam_width_field or "num_beams") if options.searches else "n"
            raise FieldError(
                field,
                f"{options.width} sequences of up to {max_tokens} new tokens could never fit the "
                f"cache of {self._cache_blocks * BLOCK_SIZE} tokens. Lower {field}, lower "
                f"{request.token_limit_field} to {in_cache}, or serve with more --kv-tokens.",
            )
        return min(max_tokens, in_cache)
