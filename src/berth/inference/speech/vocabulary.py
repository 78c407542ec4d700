"""Whisper's special tokens, and the tokens that it may never generate."""

from array import array
from collections.abc import Sequence

from berth.checkpoints.checkpoint import Checkpoint
from berth.errors import InputError
from berth.inference.text.tokenizer import Tokenizer
from berth.models.whisper import WhisperConfig
from berth.protocol.languages import LANGUAGES

# These begin annotations that are not speech, such as speaker tags, [NOISE] and music notes.
_NON_SPEECH_SYMBOLS = [
    *'"#()*+/:;<=>@[\\]^_`{|}~\u300c\u300d\u300e\u300f',
    *("<<", ">>", "<<<", ">>>", "--", "---", "-(", "-[", "('", '("', "((", "))", "(((", ")))"),
    *("[[", "]]", "{{", "}}", "\u266a\u266a", "\u266a\u266a\u266a"),
]
# A music symbol may take several tokens. They all share the first, so suppressing that is enough.
_MUSIC_SYMBOLS = "\u2669\u266a\u266b\u266c\u266d\u266e\u266f"


class WhisperVocabulary:
    """A Whisper checkpoint's tokenizer and special token ids.

    The ids are in three ranges: text below `eos_id`, then special tokens, and then timestamps from
    `first_timestamp_id` upward.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer(checkpoint.tokenizer())
        self.config = config = checkpoint.parse_config(WhisperConfig)

        def find_id(*names: str) -> int:
            for name in names:
                token_id = self.tokenizer.token_to_id(f"<|{name}|>")
                if token_id is not None and token_id < config.vocab_size - 1:
                    return token_id
            raise InputError(
                f"The tokenizer.json of {checkpoint.name} lacks Whisper's <|{names[0]}|> token. "
                "Replace it with the tokenizer that the model was trained with.",
                code="file_damaged",
            )

        self.eos_id = find_id("endoftext")
        self.start_id = find_id("startoftranscript")
        self.previous_text_id = find_id("startofprev")
        self.no_speech_id = find_id("nospeech", "nocaptions")
        self.no_timestamps_id = find_id("notimestamps")
        self.first_timestamp_id = self.no_timestamps_id + 1
        self.task_ids = {task: find_id(task) for task in ("transcribe", "translate")}
        language_ids = {code: self.tokenizer.token_to_id(f"<|{code}|>") for code in LANGUAGES}
        self.language_ids = {code: i for code, i in language_ids.items() if i is not None}
        self.space_id = self.encode(" ")[0]

        suppressed = {self.start_id, self.previous_text_id, self.no_speech_id, find_id("startoflm")}
        suppressed |= {*self.task_ids.values(), self.encode(" -")[0], self.encode(" '")[0]}
        for symbol in [*_NON_SPEECH_SYMBOLS, *_MUSIC_SYMBOLS]:
            encodings = (self.encode(symbol), self.encode(f" {symbol}"))
            suppressed |= {ids[0] for ids in encodings if len(ids) == 1 or symbol in _MUSIC_SYMBOLS}
        self.suppressed_ids = array("i", sorted(suppressed))

    def encode(self, text: str) -> list[int]:
        """Encode plain text. It is split inside each "<|", so it cannot form a special token."""
        pieces = text.replace("<|", "<\0|").split("\0")
        return [i for text in pieces for i in self.tokenizer.encode(text, add_special_tokens=False)]

    def strip_eos(self, token_ids: Sequence[int]) -> list[int]:
        return [i for i in token_ids if i != self.eos_id]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of the tokens, leaving out special tokens and timestamps."""
        data = b"".join(self.tokenizer.token_to_bytes(i) for i in token_ids if i < self.eos_id)
        return data.decode(errors="replace")
