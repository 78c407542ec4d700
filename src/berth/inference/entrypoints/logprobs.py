"""Writes log probabilities in OpenAI's two shapes, and a prompt's in vLLM's."""

import codecs
from collections.abc import Sequence

from berth.inference.core.request import PromptLogprob
from berth.inference.sampling.policy import TokenLogprob
from berth.inference.text.tokenizer import Tokenizer
from berth.utils.validation import Json


class LogprobFormatter:
    """Turns the engine's token ids and log probabilities into the fields of a response."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def format_chat(self, entries: Sequence[TokenLogprob]) -> Json:
        """Return the "logprobs" of a chat's choice."""
        content = [
            self._format_chat_entry(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._format_chat_entry(*pair) for pair in entry.top_logprobs]}
            for entry in entries
        ]
        return {"content": content}

    def format_completion(self, entries: Sequence[TokenLogprob], text_start: int) -> Json:
        """Return the "logprobs" of a completion that begins at `text_start` in its choice."""
        return {
            "tokens": [self._format_token(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [self._format_alternatives(entry) for entry in entries],
            "text_offset": [text_start + entry.text_offset for entry in entries],
        }

    def format_echo(
        self,
        prompt: str | list[int],
        token_ids: list[int],
        scores: Sequence[PromptLogprob],
        num_top_logprobs: int,
    ) -> Json:
        """Return the prompt's part of a completion's "logprobs". The first token has no score."""
        alternatives = (self._format_alternatives(each, num_top_logprobs) for each in scores)
        if isinstance(prompt, str):
            offsets = self._locate_in_text(prompt)
        else:
            offsets = self._locate_in_decoded(prompt)
        return {
            "tokens": [self._format_token(token_id) for token_id in token_ids],
            "token_logprobs": [None, *(each.logprob for each in scores)],
            "top_logprobs": [None, *alternatives],
            "text_offset": offsets,
        }

    def format_prompt(
        self, scores: Sequence[PromptLogprob], num_top_logprobs: int
    ) -> list[Json | None]:
        """Return "prompt_logprobs": for each position, the actual token and then the best ones."""
        positions: list[Json | None] = [None]
        for token_id, logprob, rank, top_logprobs in scores:
            ranked = [(rank, (token_id, logprob)), *enumerate(top_logprobs[:num_top_logprobs], 1)]
            positions.append(
                {
                    str(i): {"logprob": p, "rank": r, "decoded_token": self._format_token(i)}
                    for r, (i, p) in ranked
                }
            )
        return positions

    def _format_token(self, token_id: int) -> str:
        data = self._tokenizer.token_to_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:  # This is OpenAI's notation for part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _format_chat_entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.detokenize_continuation(token_id, False))
        return {"token": self._format_token(token_id), "logprob": logprob, "bytes": data}

    def _format_alternatives(
        self, entry: TokenLogprob | PromptLogprob, count: int | None = None
    ) -> dict[str, float]:
        """Map the best tokens, and as in OpenAI's API the actual one, to their log probabilities.

        Of two tokens with the same text, the more likely one is kept. Clients compare a token's
        value with the largest here to learn whether greedy decoding would have chosen it.
        """
        listed: dict[str, float] = {}
        for token_id, logprob in (*entry.top_logprobs[:count], (entry.token_id, entry.logprob)):
            listed.setdefault(self._format_token(token_id), logprob)
        return listed

    def _locate_in_text(self, text: str) -> list[int]:
        """Return where each token of a prompt begins in its text."""
        offsets, previous_end = [], 0
        for start, end in self._tokenizer.find_token_spans(text):
            offset = start if end else previous_end  # A token that the tokenizer adds has no span.
            # Some tokenizers leave a token's leading space out of its span.
            while offset > previous_end and text[offset - 1] == " ":
                offset -= 1
            offsets.append(offset)
            previous_end = max(previous_end, end)
        return offsets

    def _locate_in_decoded(self, token_ids: list[int]) -> list[int]:
        """Return where each token begins in the text that the tokens decode to."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [self._tokenizer.token_to_bytes(token_id) for token_id in token_ids]
        if self._tokenizer.adds_leading_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        offsets, length = [], 0
        for piece in pieces:
            # A piece that starts a character ends an unfinished one, which becomes U+FFFD.
            if piece and piece[0] & 0xC0 != 0x80:
                length += len(decoder.decode(b"", final=True))
            offsets.append(length)
            length += len(decoder.decode(piece))
        return offsets
