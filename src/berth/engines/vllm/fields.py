"""The request fields of vLLM's own that any client may send, and the first release to read each.

vLLM ignores a field that it does not know, so a field goes only to a route and release that has it.
These are left out on purpose:

- `chat_template`, `prompt_embeds`, `logits_processors`, `vllm_xargs`, `mm_processor_kwargs`,
  `media_io_kwargs`, `kv_transfer_params` and `ec_transfer_params` carry code, tensors or addresses.
- `priority`, `request_id` and `session_id` affect other clients' requests.
- `watermarking` is the operator's choice.
"""

from collections.abc import Mapping

from berth.engines.base.install import Version

FieldReleases = Mapping[str, Version]

STRUCTURAL_TAG_FIELDS = ("structural_tag", "structured_outputs.structural_tag")
# Without one of these, the answer would be wrong.
BINDING_FIELDS = ("bad_words", "allowed_token_ids", *STRUCTURAL_TAG_FIELDS)
THINKING_BUDGET_FIELDS = ("thinking_token_budget", "thinking_budget_tokens")
# vLLM reads these before or after a beam search, and ignores its other fields during one.
BEAM_SEARCH_FIELDS = (
    *("add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
    *("documents", "echo", "include_reasoning", "return_prompt_text"),
)

_ALWAYS: Version = ()
_GENERATION_FIELDS: FieldReleases = {
    **dict.fromkeys(("add_special_tokens", "spaces_between_special_tokens"), _ALWAYS),
    **dict.fromkeys(("truncate_prompt_tokens", "return_tokens_as_token_ids"), _ALWAYS),
    "repetition_detection": (0, 17),
    "truncation_side": (0, 22),
    "logprob_token_ids": (0, 26),
    **dict.fromkeys(("stream_interval", "routed_experts_prompt_start"), (0, 27)),
}
COMPLETION_FIELDS: FieldReleases = {
    **_GENERATION_FIELDS,
    "allowed_token_ids": _ALWAYS,
    **dict.fromkeys(STRUCTURAL_TAG_FIELDS, (0, 11)),
    "thinking_token_budget": (0, 22),
    "bad_words": (0, 26),
}
CHAT_FIELDS: FieldReleases = {
    **_GENERATION_FIELDS,
    **dict.fromkeys(("documents", "echo", *STRUCTURAL_TAG_FIELDS), _ALWAYS),
    "allowed_token_ids": (0, 9, 1),
    "bad_words": (0, 9, 2),
    "include_reasoning": (0, 10, 1),
    "thinking_token_budget": (0, 19),
    "return_prompt_text": (0, 21),
    # This is llama.cpp's name. Earlier releases may refuse a budget without --reasoning-config.
    "thinking_budget_tokens": (0, 32),
}
EMBEDDING_FIELDS: FieldReleases = {
    "add_special_tokens": _ALWAYS,
    **dict.fromkeys(("normalize", "use_activation"), (0, 10, 1)),
    **dict.fromkeys(("embed_dtype", "endianness"), (0, 11, 1)),
    "cache_salt": (0, 16),
    "truncation_side": (0, 18),
    "padding": (0, 27),
}

# Fields that Berth knows, and that an older release would ignore.
LATER_COMPLETION_FIELDS: FieldReleases = {"cache_salt": (0, 10), "return_token_ids": (0, 10, 2)}
LATER_CHAT_FIELDS: FieldReleases = {**LATER_COMPLETION_FIELDS, "cache_salt": (0, 9)}


def list_supported(fields: FieldReleases, version: Version) -> set[str]:
    return {name for name, release in fields.items() if version >= release}
