"""The pre-tokenizers of BPE vocabularies, by the name that `tokenizer.ggml.pre` gives them.

A GGUF file holds only that name. The patterns are those of each model's own tokenizer.json, some of
which llama.cpp approximates because its regular expressions have no classes for letter case.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """How a text is divided into the words that BPE merges separately.

    Attributes:
        patterns: Each pattern splits the pieces that the one before it left, and drops no text.
        ignore_merges: A word that is in the vocabulary is one token, whatever the merges give.
        adds_bos: Whether a prompt starts with BOS, if the file does not say.
        is_byte_level: False if tokens are spelled as in SentencePiece, with byte fallback.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    adds_bos: bool = False
    is_byte_level: bool = True


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _build_gpt4_pattern(
    number: str, letter: str = r"\p{L}", after_symbols: str = r"[\r\n]*"
) -> str:
    symbols = rf" ?[^\s{letter}\p{{N}}]+{after_symbols}"
    return f"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}|{symbols}|{_SPACES}"


def _build_cased_pattern(
    number: str, suffix: str = "", excluded: str = "", after_symbols: str = r"[\r\n/]*"
) -> str:
    """Return a pattern that also starts a word at each change from lower case to upper case."""
    upper, lower = f"[{_UPPER}{excluded}]", f"[{_LOWER}{excluded}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return f"{words}|{number}|{_SYMBOLS}{after_symbols}|{_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = _build_gpt4_pattern(_THREE_DIGITS)
_GPT4O = _build_cased_pattern(_THREE_DIGITS, f"{_CONTRACTION}?")
_KIMI = r"\p{Han}+|" + _build_cased_pattern(
    _THREE_DIGITS, f"{_CONTRACTION}?", excluded=r"&&[^\p{Han}]", after_symbols=r"[\r\n]*"
)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM lists the cased letters one by one, and its list lacks these.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de "
    "jina-v2-code": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_GPT4,), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT4,)),
    "glm4 glm5": PreTokenizer((_GPT4,), ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _build_gpt4_pattern(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open "
    "grok-2": PreTokenizer((_build_gpt4_pattern(_DIGIT),)),
    "qwen35": PreTokenizer((_build_gpt4_pattern(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "seed-coder": PreTokenizer((_build_gpt4_pattern(_DIGIT, after_symbols=""),)),
    "tekken pixtral": PreTokenizer(
        (_build_cased_pattern(_DIGIT),), ignore_merges=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((), adds_bos=True, is_byte_level=False),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
