"""Prompts for code models that write the text between a prefix and a suffix."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from berth.protocol.errors import FieldError


@dataclass(frozen=True)
class FimFormat:
    """The fill-in-the-middle (FIM) tokens of one model family.

    Attributes:
        middle: The token after which the model writes. Without one, it continues the prefix.
        suffix_first: The suffix comes before the prefix.
        file_separator: The token before each file of a repository, if the model has one.
        repository: The token before the repository's name, if the model has one.
        end_tokens: Tokens other than the model's usual ones that end the middle.
    """

    prefix: str
    suffix: str
    middle: str = ""
    suffix_first: bool = False
    file_separator: str = ""
    repository: str = ""
    end_tokens: tuple[str, ...] = ()

    def list_sections(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()
    ) -> list[tuple[str, str]]:
        """Return the prompt as pairs of a token and the text after it.

        `files` are the names and texts of other files of the repository. On SentencePiece models,
        the reference code encodes only the prefix with the usual space in front.
        """
        sections = []
        if files and self.file_separator:
            # StarCoder2 has no line break after the repository, and the file's name in the prefix.
            is_starcoder = self.file_separator == "<file_sep>"
            if self.repository:
                sections.append((self.repository, "project" if is_starcoder else "project\n"))
            sections += [(self.file_separator, f"{name}\n{text}") for name, text in files]
            sections.append((self.file_separator, "" if is_starcoder else "file\n"))
            prefix = f"file\n{prefix}" if is_starcoder else prefix
        else:  # A model without the tokens has seen other files only as part of the prefix.
            prefix = "".join(f"{text}\n\n" for _, text in files) + prefix
        parts = [(self.prefix, prefix), (self.suffix, suffix)]
        sections += reversed(parts) if self.suffix_first else parts
        return [*sections, (self.middle, "")] if self.middle else sections

    def build_prompt(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> str:
        """Write the sections as one text, for an engine that takes nothing else."""
        return "".join(token + text for token, text in self.list_sections(prefix, suffix, files))


_DEEPSEEK = "<\uff5cfim\u2581{}\uff5c>"
FIM_FORMATS = (
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FimFormat(_DEEPSEEK.format("begin"), _DEEPSEEK.format("hole"), _DEEPSEEK.format("end")),
    FimFormat("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FimFormat("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
    FimFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed
    FimFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_REPOSITORY_TOKENS = ("<|repo_name|>", "<repo_name>", "<reponame>")
_END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>")
# Every token that `find_fim_format` may ask about.
FIM_TOKENS = (
    *(token for f in FIM_FORMATS for token in (f.prefix, f.suffix, f.middle) if token),
    *_FILE_SEPARATORS,
    *_REPOSITORY_TOKENS,
    *_END_TOKENS,
)


def find_fim_format(has_token: Callable[[str], bool]) -> FimFormat | None:
    """Return the format whose tokens a vocabulary has, with the optional tokens that it has too."""

    def find_first(tokens: Iterable[str]) -> str:
        return next(filter(has_token, tokens), "")

    for fim in FIM_FORMATS:
        markers = [token for token in (fim.prefix, fim.suffix, fim.middle) if token]
        if all(map(has_token, markers)):
            others = filter(has_token, (*_END_TOKENS, *_FILE_SEPARATORS, *_REPOSITORY_TOKENS))
            return replace(
                fim,
                file_separator=find_first(_FILE_SEPARATORS),
                repository=find_first(_REPOSITORY_TOKENS),
                end_tokens=(*markers, *others),
            )
    return None


def no_fim_tokens_error() -> FieldError:
    problem = "This model has no fill-in-the-middle tokens. Use a code model, or send no suffix."
    return FieldError("suffix", problem)
