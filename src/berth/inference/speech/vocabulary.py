"""Whisper's control tokens, and the tokens that it may not write."""

from array import array
from pathlib import Path

from berth.checkpoints.checkpoint import TOKENIZER_FILE
from berth.checkpoints.whisper import WhisperConfig
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.languages import LANGUAGES
from berth.utils.files import damaged_file_error

# What annotates a transcript, and is not speech: speaker tags, [NOISE], music notes.
_ANNOTATIONS = [
    *'"#()*+/:;<=>@[\\]^_`{|}~\u300c\u300d\u300e\u300f',
    *("<<", ">>", "<<<", ">>>", "--", "---", "-(", "-[", "('", '("', "((", "))", "(((", ")))"),
    *("[[", "]]", "{{", "}}", "\u266a\u266a", "\u266a\u266a\u266a"),
]
_NOTES = "\u2669\u266a\u266b\u266c\u266d\u266e\u266f"  # these share a first token, which is enough


class Vocabulary:
    def __init__(self, folder: Path, config: WhisperConfig) -> None:
        self.tokenizer = Tokenizer(folder)
        self.multilingual = config.is_multilingual
        self.context = config.max_target_positions

        def control(*names: str) -> int:
            for name in names:
                token = self.tokenizer.token_id(f"<|{name}|>")
                if token is not None and token < config.vocab_size - 1:
                    return token
            raise damaged_file_error(folder / TOKENIZER_FILE, f"it lacks Whisper's <|{names[0]}|>")

        self.end = control("endoftext")
        self.start = control("startoftranscript")
        self.previous = control("startofprev")
        self.no_speech = control("nospeech", "nocaptions")
        self.no_timestamps = control("notimestamps")
        self.first_timestamp = self.no_timestamps + 1
        self.tasks = {task: control(task) for task in ("transcribe", "translate")}
        tokens = {code: self.tokenizer.token_id(f"<|{code}|>") for code in LANGUAGES}
        self.languages = {code: token for code, token in tokens.items() if token is not None}
        self.blank = self.encode(" ")[0]

        banned = {
            self.start,
            self.previous,
            self.no_speech,
            control("startoflm"),
            *self.tasks.values(),
        }
        banned |= {self.encode(text)[0] for text in (" -", " '")}
        for symbol in [*_ANNOTATIONS, *_NOTES]:
            spellings = (self.encode(symbol), self.encode(f" {symbol}"))
            banned |= {ids[0] for ids in spellings if len(ids) == 1 or symbol in _NOTES}
        self.suppressed = array("i", sorted(banned))

    def encode(self, text: str) -> list[int]:
        """A client's text never becomes a control token."""
        pieces = text.replace("<|", "<\0|").split("\0")
        return [
            t for piece in pieces for t in self.tokenizer.encode(piece, add_special_tokens=False)
        ]

    def text(self, tokens: list[int]) -> str:
        data = b"".join(self.tokenizer.token_bytes(token) for token in tokens if token < self.end)
        return data.decode(errors="replace")
